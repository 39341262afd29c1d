"""What is learned: function spaces, their targets, floor and theorem, and users' problems."""
