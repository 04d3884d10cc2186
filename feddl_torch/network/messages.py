"""What a coordinator and its sites tell each other, as JSON. Tensors travel in segments."""

from enum import Enum
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from feddl_torch.errors import ProtocolError
from feddl_torch.privacy.settings import CentralDP, DistributedDP, LocalDP, Privacy, RecordDP
from feddl_torch.secagg import SecureAggregation

PROTOCOL = "1"
PROTOCOL_HEADER, INSTANCE_HEADER, CHECKSUM_HEADER = "feddl-protocol", "feddl-instance", "feddl-checksum"
SMALLEST_SEGMENT, LARGEST_SEGMENT = 2**10, 2**26
MOST_SITES = 10_000
SITE_NAME = "[A-Za-z0-9][A-Za-z0-9_.-]{0,62}"

Count = Annotated[int, Field(ge=0, le=2**40)]
Positive = Annotated[int, Field(ge=1, le=2**40)]
Token = Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
SiteName = Annotated[str, Field(pattern=f"^{SITE_NAME}$")]
Reason = Literal["model", "privacy", "protocol", "stopped"]
SiteState = Literal["never seen", "online", "working", "silent", "left", "revoked"]
Activity = Literal["starting", "waiting for sites", "in a round", "between rounds", "finishing"]
TaskKind = Literal["begin", "invite", "secure", "train", "evaluate", "finish"]


class Message(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        strict=True,
        extra="forbid",
        val_json_bytes="base64",
        ser_json_bytes="base64",
        ser_json_inf_nan="constants",
    )

    def encode(self) -> bytes:
        return self.model_dump_json().encode()

    @classmethod
    def decode(cls, content: bytes) -> Self:
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            # Without the value, which may be a secret.
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"])) or "its text"
            raise ProtocolError(printable(f"it is no valid {cls.__name__} ({place}: {fault['msg']})")) from None


def printable(text: str) -> str:
    """The other side's words, fit for a terminal."""
    return "".join(character if character.isprintable() else " " for character in text[:500])


class Offer(Message):
    """Privacy settings, under the name of their mode."""

    central: CentralDP | None = None
    local: LocalDP | None = None
    distributed: DistributedDP | None = None
    record: RecordDP | None = None

    @classmethod
    def of(cls, privacy: Privacy | None) -> Offer:
        modes = {"central": CentralDP, "local": LocalDP, "distributed": DistributedDP, "record": RecordDP}
        return cls.model_validate({name: privacy for name, mode in modes.items() if isinstance(privacy, mode)})

    @property
    def settings(self) -> Privacy | None:
        return self.central or self.local or self.distributed or self.record


class Run(Message):
    """The terms that a site checks before it joins.

    Attributes:
        charged: The rounds that have been charged so far.
        taken: The turns that this site may have had in them.
        seeded: The coordinator's own noise is not secret.
    """

    name: Token
    client: Count
    model: dict[str, str]
    privacy: Offer
    secure: SecureAggregation | None
    population: Annotated[int, Field(ge=1, le=MOST_SITES)]
    clients_per_round: Positive | None
    rounds: Annotated[int, Field(ge=1, le=10**9)]
    weighting: Literal["examples", "uniform"] | None
    watched: bool
    seeded: bool
    bfloat16: bool
    segment_bytes: Annotated[int, Field(ge=SMALLEST_SEGMENT, le=LARGEST_SEGMENT, multiple_of=8)]
    patience: Annotated[float, Field(ge=0.1, le=86_400)]
    charged: Count = 0
    taken: Count = 0


class Declaration(Message):
    """What a site makes public when it joins. It gives only the numbers that the run needs."""

    run: Token
    examples: Positive = 1
    batch_size: Positive = 1
    steps: Annotated[int, Field(ge=1, le=10**9)] = 1
    validates: bool = False


class Departure(Message):
    """Why a site leaves. There is no free text, so that no error of a site's own can reach the coordinator."""

    reason: Literal["model", "privacy", "stopped"]


class Task(Message):
    """One step of a round, for one site.

    Attributes:
        model: The checksum of the weights to work on.
        noise_multiplier: Under `RecordDP`, what the coordinator has accounted for this site.
        announcement: The plan's public state for this round, such as an adaptive clip norm.
        weights: Under a secure sum of a weighted mean, each member's public weight.
        message: That of secure aggregation.
    """

    id: Token
    kind: TaskKind
    round: Positive
    charged: Count
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    model: Token | None = None
    noise_multiplier: Annotated[float, Field(ge=0, le=1e10)] | None = None
    announcement: Annotated[dict[str, float], Field(max_length=8)] = {}
    weights: dict[Count, Positive] = {}
    message: bytes = b""


class Results(Message):
    """A site's metrics on its validation data."""

    examples: Positive
    metrics: Annotated[dict[Annotated[str, Field(pattern=r"^[^\p{C}]{1,100}$")], float], Field(max_length=200)]


class SiteStatus(Message):
    """The counts of turns are left out while cohorts are secret."""

    name: SiteName
    state: SiteState
    reason: Reason | None
    answered: Count | None
    missed: Count | None


class Status(Message):
    round: Count
    rounds: Count
    activity: Activity
    sites: list[SiteStatus]


class Fault(Enum):
    """Why a request is refused, with its HTTP status. A site's next move follows from that alone."""

    MALFORMED = 400
    UNKNOWN = 401
    FORBIDDEN = 403
    STALLED = 408
    NOT_JOINED = 409
    NO_SUCH_TASK = 410
    DAMAGED = 412
    TOO_LARGE = 413
    INVALID = 422
    OTHER_PROTOCOL = 426
    HEAD_TOO_LARGE = 431
    UNAVAILABLE = 503


class Refusal(Exception):
    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault
