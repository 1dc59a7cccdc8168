"""The preset view of a comparison in MLflow's UI.

Its format is MLflow's internal one, so a browser test guards it.
"""

import json

from ..records import Entry, Study

TAG = "mlflow.sharedViewState.kopt"
MOST_RUNS = 100
"""The page loads no more, and a chart leaves out the rest without a word."""


# Places in MLflow's palette of 29 colours, the most distinct first.
_PALETTE_SIZE = 29
_COLOURS: tuple[int, ...] = (26, 15, 19, 2, 9, 1, 28, 8, 3, 6, 0, 12, 24, 4, 20, 17)
_COLOURS += (21, 16, 25, 13, 7, 23, 10, 5, 14)


def _colour_of(group: str) -> int:
    """MLflow colours a group of runs by a Fletcher checksum of its name, and by nothing else."""
    low = high = 0
    for unit in memoryview(f"tag.legend.{group}".encode("utf-16"))[2:].cast("H"):
        low = (low + unit) % 255
        high = (high + low) % 255
    return (low | high << 8) % _PALETTE_SIZE


def run_tags(study: Study, entry: Entry) -> dict[str, str]:
    """The legend is the contender's name, with as many zero-width spaces as give it its colour."""
    wanted = _COLOURS[study.contenders.index(entry.key) % len(_COLOURS)]
    spellings = (entry.name + "\u200b" * count for count in range(255))
    legend = next((x for x in spellings if _colour_of(x) == wanted), entry.name)
    return {"comparison": study.comparison, "legend": legend}


def link(server: str, experiment: str) -> str:
    options = "workflowType=machine_learning&compareRunsMode=CHART&viewStateShareKey=kopt"
    return f"{server}/#/experiments/{experiment}/runs?{options}"


def state(study: Study) -> str:
    scales = {"val_loss": "log", "train_loss": "log"}
    scales |= {f"val_{study.metric}": "linear"} if study.metric else {}
    scales |= {"grad_norm": "log"}
    common = {"deleted": False, "isGenerated": False}
    charts = [
        {
            "uuid": f"kopt-{number}",
            "type": "LINE",
            "metricKey": metric,
            "metricSectionId": "kopt",
            "scaleType": scale,
            "xAxisKey": "step",
            "xAxisScaleType": "linear",
            "lineSmoothness": 0,
            "runsCountToCompare": len(study.contenders),
            **common,
        }
        for number, (metric, scale) in enumerate(scales.items())
    ]
    section = {
        "uuid": "kopt",
        "name": "Final runs: mean and range over replicates",
        "display": True,
        "isReordered": False,
        "columns": 1,
        "cardHeight": 520,
    }
    return json.dumps(
        {
            "searchFilter": f"tags.phase = 'final' and tags.comparison = '{study.comparison}' "
            "and attributes.status = 'FINISHED'",
            "groupBy": {
                "aggregateFunction": "average",
                "groupByKeys": [{"mode": "tag", "groupByData": "legend"}],
            },
            "runListHidden": True,
            "runsHiddenMode": "SHOW_ALL",
            "compareRunSections": [section | common],
            "compareRunCharts": charts,
        }
    )
