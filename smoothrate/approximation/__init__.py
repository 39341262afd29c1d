"""How fast a transformer's error falls with its size, when there is no noise."""
