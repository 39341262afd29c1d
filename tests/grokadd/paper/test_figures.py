"""The studies' figures can be read."""

from itertools import combinations
from types import SimpleNamespace

import pytest

from grokadd.paper.catalogue import STUDIES
from grokadd.paper.figures import panels

WITH_PANELS = {name: study for name, study in STUDIES.items() if panels in study.figures.values()}


@pytest.mark.slow
@pytest.mark.parametrize("study", WITH_PANELS.values(), ids=WITH_PANELS)
def test_the_titles_of_the_panels_are_apart_and_inside_the_figure(study):
    curves = {name: [0, 1] for name in ("step", "train", "test", "circular")}
    run = SimpleNamespace(curves=curves, phase_change=None)
    figure = panels({arm: [run] for arm in study.arms}, study.arms)
    figure.draw_without_rendering()

    assert [axes.get_title().replace("\n", " ") for axes in figure.axes] == [*study.arms.values()]
    boxes = [axes.title.get_window_extent() for axes in figure.axes]
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
    assert all(box.x0 >= 0 and box.x1 <= figure.bbox.x1 for box in boxes)


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_no_figure_is_drawn_without_runs(study):
    runs = {arm: [] for arm in study.arms}
    assert not [name for name, draw in study.figures.items() if draw(runs, study.arms)]
