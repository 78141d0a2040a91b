"""The watchers: each starts from one family of symptoms, and names the user's line."""

from gradlint.trace.coverage import Coverage
from gradlint.trace.symptoms.adapters import Adapters
from gradlint.trace.symptoms.clipping import Clipping
from gradlint.trace.symptoms.cuts import Cuts
from gradlint.trace.symptoms.errors import Errors
from gradlint.trace.symptoms.freezes import Freezes
from gradlint.trace.symptoms.grad_reads import GradReads
from gradlint.trace.symptoms.idle_code import IdleCode
from gradlint.trace.symptoms.late_freezes import LateFreezes
from gradlint.trace.symptoms.lost_writes import LostWrites
from gradlint.trace.symptoms.non_finite import NonFinite
from gradlint.trace.symptoms.order import Order
from gradlint.trace.symptoms.partitions import Partitions
from gradlint.trace.symptoms.ranks import Ranks
from gradlint.trace.symptoms.reuse import Reuse
from gradlint.trace.symptoms.strays import Strays
from gradlint.trace.symptoms.unreached import Unreached
from gradlint.trace.symptoms.updates import Updates
from gradlint.trace.symptoms.zeros import Zeros
from gradlint.trace.zero_starts import Gates

# Those with the more exact causes come first, and claim the parameters that they explain.
WATCHERS = (
    *(Adapters, LateFreezes, Freezes, Cuts, Errors, Reuse, GradReads, Partitions, LostWrites, Ranks),
    *(Order, Clipping, Strays, NonFinite, Zeros, Updates, Unreached, IdleCode, Gates, Coverage),
)
