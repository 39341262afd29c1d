"""When a model learns, and how suddenly: delays, collapses and progress measures."""
