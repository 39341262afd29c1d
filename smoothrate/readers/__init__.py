"""Users' tables of sizes and errors."""
