"""A study as one HTML page that needs no other file."""

from itertools import cycle

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from noiseplan.study import verdict
from noiseplan.study.findings import Findings
from noiseplan.study.report import charts, tables
from noiseplan.study.report import plans as plan_words
from noiseplan.study.rows import AS_DESIGNED, MEASURES, PRIVATE, UNIFORM


def page(study: Findings) -> str:
    plans, plan = study.plans, study.plans[study.best]
    palette = cycle(charts.COLOURS)
    colours = {name: charts.GREY if name == UNIFORM else next(palette) for name in plans}
    stated = {name: each.certificate.assumptions for name, each in plans.items()}
    assumptions = {
        text: [name for name in plans if text in stated[name]] for texts in stated.values() for text in texts
    }
    is_known = np.isfinite(study.survival).all() and study.survival.max() > 0
    environment = Environment(
        loader=PackageLoader("noiseplan.study.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        study=study,
        plan=plan,
        colours=colours,
        assumptions=assumptions,
        unit="round" if plan.privacy_unit == "client" else "step",
        multipliers={name: each.noise_multipliers for name, each in plans.items()},
        charges={name: each.charges for name, each in plans.items()},
        moments={
            name: 100 * np.array([each.geometry.share(step) for step in range(each.steps)])
            for name, each in plans.items()
            if each.geometry and any(each.geometry.shares)
        },
        survival=study.survival / study.survival.max() if is_known else None,
        public=tables.by_measure(study, AS_DESIGNED),
        private=tables.by_measure(study, PRIVATE),
        measures=MEASURES,
        tables=tables,
        charts=charts,
        plan_words=plan_words,
        words=verdict,
    )
