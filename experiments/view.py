"""The preset view of a comparison in MLflow's UI. Its format is MLflow's own, so a browser test guards it."""

import json

from .palette import MANY
from .trials import Entry, Study

TAG = "mlflow.sharedViewState.kopt"


def run_tags(study: Study, entry: Entry) -> dict[str, str]:
    colour = MANY[study.contenders.index(entry.key) % len(MANY)]
    return {"comparison": study.comparison, "mlflow.runColor": colour}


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
        "name": "Final runs: mean and range over seeds",
        "display": True,
        "isReordered": False,
        "columns": 1,
        "cardHeight": 560,
    }
    return json.dumps(
        {
            "searchFilter": f"tags.phase = 'final' and tags.comparison = '{study.comparison}' and attributes.status = 'FINISHED'",
            "groupBy": {
                "aggregateFunction": "average",
                "groupByKeys": [{"mode": "param", "groupByData": "contender"}],
            },
            "runsHiddenMode": "SHOW_ALL",
            "compareRunSections": [section | common],
            "compareRunCharts": charts,
        }
    )
