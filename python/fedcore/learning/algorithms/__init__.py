"""Ready-made learning processes."""

from typing import TYPE_CHECKING

from fedcore._lazy import lazy_attributes
from fedcore.learning.algorithms.evaluation import build_fed_eval, build_per_client_eval
from fedcore.learning.algorithms.personal import PersonalProcess
from fedcore.learning.algorithms.training import (
    build_fed_sgd,
    build_unweighted_fed_avg,
    build_unweighted_fed_prox,
    build_weighted_fed_avg,
    build_weighted_fed_prox,
)

if TYPE_CHECKING:
    from fedcore.keras.kmeans import build_fed_kmeans
    from fedcore.keras.personalization import build_personalization_eval_computation
    from fedcore.keras.reconstruction.algorithms import build_fed_recon, build_fed_recon_eval
    from fedcore.learning.algorithms.fed_buff import build_fed_buff
    from fedcore.learning.algorithms.mime_lite import (
        build_mime_lite_with_optimizer_schedule,
        build_unweighted_mime_lite,
        build_weighted_mime_lite,
    )
    from fedcore.learning.algorithms.scaffold import build_scaffold
    from fedcore.learning.algorithms.schedules import build_weighted_fed_avg_with_optimizer_schedule

__all__ = [
    "PersonalProcess",
    "build_fed_buff",
    "build_fed_eval",
    "build_fed_kmeans",
    "build_fed_recon",
    "build_fed_recon_eval",
    "build_fed_sgd",
    "build_mime_lite_with_optimizer_schedule",
    "build_per_client_eval",
    "build_personalization_eval_computation",
    "build_scaffold",
    "build_unweighted_fed_avg",
    "build_unweighted_fed_prox",
    "build_unweighted_mime_lite",
    "build_weighted_fed_avg",
    "build_weighted_fed_avg_with_optimizer_schedule",
    "build_weighted_fed_prox",
    "build_weighted_mime_lite",
]
__getattr__, __dir__ = lazy_attributes(
    __name__,
    {
        "build_fed_buff": f"{__name__}.fed_buff",
        "build_mime_lite_with_optimizer_schedule": f"{__name__}.mime_lite",
        "build_scaffold": f"{__name__}.scaffold",
        "build_unweighted_mime_lite": f"{__name__}.mime_lite",
        "build_weighted_fed_avg_with_optimizer_schedule": f"{__name__}.schedules",
        "build_weighted_mime_lite": f"{__name__}.mime_lite",
        "build_fed_kmeans": "fedcore.keras.kmeans",
        "build_personalization_eval_computation": "fedcore.keras.personalization",
        "build_fed_recon": "fedcore.keras.reconstruction.algorithms",
        "build_fed_recon_eval": "fedcore.keras.reconstruction.algorithms",
    },
)
