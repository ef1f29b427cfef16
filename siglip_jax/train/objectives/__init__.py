"""Objective terms. A config can name any that is imported here by its name in lower case."""

from siglip_jax.train.objectives.contrastive import Contrastive as Contrastive
from siglip_jax.train.objectives.distillation import Distillation as Distillation
from siglip_jax.train.objectives.pairwise import Pairwise as Pairwise
from siglip_jax.train.objectives.sigmoid import Sigmoid as Sigmoid
from siglip_jax.train.objectives.softmax import Softmax as Softmax
from siglip_jax.train.objectives.term import Term as Term
from siglip_jax.train.objectives.term import TermInput as TermInput
from siglip_jax.train.objectives.term import TermOutput as TermOutput
