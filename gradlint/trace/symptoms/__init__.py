"""The watchers: each starts from one family of symptoms, and names the user's line."""

from gradlint.trace.keepers.checksums import ChecksumKeeper
from gradlint.trace.keepers.coverage import CoverageWatcher
from gradlint.trace.keepers.shards import ShardKeeper
from gradlint.trace.keepers.zero_starts import ZeroStartWatcher
from gradlint.trace.symptoms.accumulation import AccumulationWatcher
from gradlint.trace.symptoms.adapters import AdapterWatcher
from gradlint.trace.symptoms.averages import AverageWatcher
from gradlint.trace.symptoms.broadcasts import BroadcastWatcher
from gradlint.trace.symptoms.class_axes import ClassAxisWatcher
from gradlint.trace.symptoms.clipping import ClippingWatcher
from gradlint.trace.symptoms.closures import ClosureWatcher
from gradlint.trace.symptoms.cuts import CutWatcher
from gradlint.trace.symptoms.engines import EngineWatcher
from gradlint.trace.symptoms.errors import ErrorWatcher
from gradlint.trace.symptoms.freezes import FreezeWatcher
from gradlint.trace.symptoms.grad_reads import GradReadWatcher
from gradlint.trace.symptoms.idle_code import IdleCodeWatcher
from gradlint.trace.symptoms.labels import LabelWatcher
from gradlint.trace.symptoms.late_freezes import LateFreezeWatcher
from gradlint.trace.symptoms.leaks import LeakWatcher
from gradlint.trace.symptoms.left_in_eval import EvalWatcher
from gradlint.trace.symptoms.left_in_training import ValidationWatcher
from gradlint.trace.symptoms.loss_inputs import LossInputWatcher
from gradlint.trace.symptoms.lost_writes import LostWriteWatcher
from gradlint.trace.symptoms.non_finite import NonFiniteWatcher
from gradlint.trace.symptoms.order import StepOrderWatcher
from gradlint.trace.symptoms.partitions import PartitionWatcher
from gradlint.trace.symptoms.ranks import DistributedWatcher
from gradlint.trace.symptoms.refusals import RefusalWatcher
from gradlint.trace.symptoms.resumes import ResumeWatcher
from gradlint.trace.symptoms.reuse import GraphReuseWatcher
from gradlint.trace.symptoms.scaling import ScalingWatcher
from gradlint.trace.symptoms.schedules import ScheduleWatcher
from gradlint.trace.symptoms.spare_sums import SpareSumWatcher
from gradlint.trace.symptoms.statistics import StatisticsWatcher
from gradlint.trace.symptoms.strays import StrayParameterWatcher
from gradlint.trace.symptoms.targets import TargetWatcher
from gradlint.trace.symptoms.unreached import UnreachedWatcher
from gradlint.trace.symptoms.unsynced import UnaveragedWatcher, UndeliveredWatcher
from gradlint.trace.symptoms.updates import UpdateWatcher
from gradlint.trace.symptoms.withheld import WithheldWatcher
from gradlint.trace.symptoms.zeros import ZeroGradientWatcher

# Those with the more exact causes come first, and claim the parameters that they explain.
WATCHERS = (
    ShardKeeper,
    AdapterWatcher,
    LateFreezeWatcher,
    ResumeWatcher,
    FreezeWatcher,
    CutWatcher,
    LossInputWatcher,
    ClassAxisWatcher,
    LabelWatcher,
    ErrorWatcher,
    RefusalWatcher,
    GraphReuseWatcher,
    GradReadWatcher,
    PartitionWatcher,
    LostWriteWatcher,
    DistributedWatcher,
    EngineWatcher,
    UnaveragedWatcher,
    StepOrderWatcher,
    ClosureWatcher,
    ClippingWatcher,
    ScalingWatcher,
    StrayParameterWatcher,
    NonFiniteWatcher,
    ZeroGradientWatcher,
    UpdateWatcher,
    UndeliveredWatcher,
    WithheldWatcher,
    UnreachedWatcher,
    IdleCodeWatcher,
    SpareSumWatcher,
    EvalWatcher,
    ValidationWatcher,
    StatisticsWatcher,
    BroadcastWatcher,
    LeakWatcher,
    TargetWatcher,
    AverageWatcher,
    ScheduleWatcher,
    AccumulationWatcher,
    ChecksumKeeper,
    ZeroStartWatcher,
    CoverageWatcher,
)
