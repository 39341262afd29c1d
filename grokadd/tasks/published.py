"""Figures from Kumadaki and Yoshinaga, as printed. Accuracies are in %."""

from grokadd.tasks.settings import CELLS

# Table 2, by (width, layers): the accuracy on each of `DEPTH_CELLS`, and the mean squared error.
DEPTH_CELLS = (("1d+1d",), ("2d+2d",), ("3d+3d",), ())  # the last stands for all cells
DEPTH = {
    (32, 4): (0.00, 7.04, 8.21, 7.85, 141.79),
    (32, 8): (0.00, 6.79, 10.96, 10.25, 120.84),
    (64, 4): (54.55, 73.70, 97.70, 95.63, 2.03),
    (32, 16): (90.91, 100.00, 99.99, 99.93, 0.26),
    (64, 8): (90.91, 100.00, 99.99, 99.99, 0.089),
    (64, 16): (90.91, 99.75, 100.00, 99.99, 0.10),
}

# Table 3: the strength of grokking, judged by eye, by training data.
GROKKING = {
    **dict.fromkeys(("1d+1d", "2d+1d", "2d+2d"), "low"),
    "3d+3d": "medium",
    **dict.fromkeys(("3d+2d", "2d+3d", "1d+3d", "3d+1d", "mix"), "strong"),
}

# Tables 4 and 5: R² and importance at T = 10, by training.
HELIX = {
    "1d+1d": (0.031, 0.52),
    "2d+2d": (0.127, 0.47),
    "3d+2d": (0.274, 1.44),
    "mix": (0.325, 1.65),
    "64x4": (0.261, 0.91),
    "frozen": (0.325, 1.65),
    "free": (0.372, 1.74),
}

# Tables 5 and 6, at (64, 4).
ACCURACY = {"64x4": 95.63, "frozen": 98.42, "free": 99.97}
BY_CELL = {
    name: dict(zip(CELLS, values, strict=True))
    for name, values in {
        "64x4": (54.55, 45.98, 85.16, 66.67, 73.70, 91.01, 84.48, 85.08, 97.70),
        "free": (0.00, 23.44, 99.44, 2.44, 88.61, 99.89, 99.89, 99.83, 100.00),
    }.items()
}
