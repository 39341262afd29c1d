"""Users' matrices and problem lists, and models on the Hugging Face hub."""
