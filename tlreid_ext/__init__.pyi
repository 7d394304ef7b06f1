from .embedding.embedder import Embedder as Embedder
from .errors import UserError as UserError
from .gallery.search import Gallery as Gallery
from .model.losses import CircleLoss as CircleLoss
from .model.losses import ContrastiveLoss as ContrastiveLoss
from .model.losses import InstanceLoss as InstanceLoss
from .model.losses import TwoFoldLoss as TwoFoldLoss
from .ranking.clustering import cluster_features as cluster_features
from .ranking.dropin import re_ranking as re_ranking
from .ranking.jaccard_graph import build_jaccard_graph as build_jaccard_graph
from .ranking.jaccard_graph import compute_jaccard_distance as compute_jaccard_distance
from .ranking.methods import Reranker as Reranker
from .ranking.methods import register_reranker as register_reranker
from .ranking.methods import rerank as rerank
from .ranking.metrics import Scores as Scores
from .ranking.metrics import evaluate as evaluate
from .ranking.pooling import pool_features as pool_features
from .ranking.result import Ranking as Ranking
from .torchreid_adapter.models import register_model as register_model
from .torchreid_adapter.patches import register as register
from .training.criterion import Criterion as Criterion
from .training.engine import TwoFoldEngine as TwoFoldEngine
from .utils.distributed import use_process_group as use_process_group

__version__: str
