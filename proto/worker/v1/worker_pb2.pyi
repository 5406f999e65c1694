from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoResponse(_message.Message):
    __slots__ = ("role", "pid", "fingerprint", "max_length_tokens", "page_size_tokens", "pages", "max_running_requests", "draining", "stuck", "load", "totals", "transfers", "parallel", "adapters", "adapter_digests", "state_pages", "snapshot_pages", "features", "start_role", "role_obstacle", "elastic_gateways", "rates", "timing", "links", "page_bytes", "chunk_tokens", "target_gap_seconds", "tiers", "core_table", "vision", "wanted_tiles")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LinksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ROLE_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    STUCK_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_PAGES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    START_ROLE_FIELD_NUMBER: _ClassVar[int]
    ROLE_OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    ELASTIC_GATEWAYS_FIELD_NUMBER: _ClassVar[int]
    RATES_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHUNK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TARGET_GAP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    CORE_TABLE_FIELD_NUMBER: _ClassVar[int]
    VISION_FIELD_NUMBER: _ClassVar[int]
    WANTED_TILES_FIELD_NUMBER: _ClassVar[int]
    role: str
    pid: int
    fingerprint: _containers.ScalarMap[str, str]
    max_length_tokens: int
    page_size_tokens: int
    pages: PageCounts
    max_running_requests: int
    draining: bool
    stuck: bool
    load: Load
    totals: Totals
    transfers: Transfers
    parallel: str
    adapters: _containers.RepeatedCompositeFieldContainer[Adapter]
    adapter_digests: _containers.RepeatedScalarFieldContainer[str]
    state_pages: PageCounts
    snapshot_pages: int
    features: _containers.RepeatedScalarFieldContainer[str]
    start_role: str
    role_obstacle: str
    elastic_gateways: _containers.RepeatedScalarFieldContainer[int]
    rates: Rates
    timing: Timing
    links: _containers.ScalarMap[str, float]
    page_bytes: int
    chunk_tokens: int
    target_gap_seconds: float
    tiers: TierUsage
    core_table: str
    vision: str
    wanted_tiles: _containers.RepeatedCompositeFieldContainer[WantedTile]
    def __init__(self, role: _Optional[str] = ..., pid: _Optional[int] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., max_length_tokens: _Optional[int] = ..., page_size_tokens: _Optional[int] = ..., pages: _Optional[_Union[PageCounts, _Mapping]] = ..., max_running_requests: _Optional[int] = ..., draining: bool = ..., stuck: bool = ..., load: _Optional[_Union[Load, _Mapping]] = ..., totals: _Optional[_Union[Totals, _Mapping]] = ..., transfers: _Optional[_Union[Transfers, _Mapping]] = ..., parallel: _Optional[str] = ..., adapters: _Optional[_Iterable[_Union[Adapter, _Mapping]]] = ..., adapter_digests: _Optional[_Iterable[str]] = ..., state_pages: _Optional[_Union[PageCounts, _Mapping]] = ..., snapshot_pages: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ..., start_role: _Optional[str] = ..., role_obstacle: _Optional[str] = ..., elastic_gateways: _Optional[_Iterable[int]] = ..., rates: _Optional[_Union[Rates, _Mapping]] = ..., timing: _Optional[_Union[Timing, _Mapping]] = ..., links: _Optional[_Mapping[str, float]] = ..., page_bytes: _Optional[int] = ..., chunk_tokens: _Optional[int] = ..., target_gap_seconds: _Optional[float] = ..., tiers: _Optional[_Union[TierUsage, _Mapping]] = ..., core_table: _Optional[str] = ..., vision: _Optional[str] = ..., wanted_tiles: _Optional[_Iterable[_Union[WantedTile, _Mapping]]] = ...) -> None: ...

class WantedTile(_message.Message):
    __slots__ = ("key", "number")
    KEY_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    number: int
    def __init__(self, key: _Optional[bytes] = ..., number: _Optional[int] = ...) -> None: ...

class SendTileRequest(_message.Message):
    __slots__ = ("data", "key", "scales", "offsets")
    DATA_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    key: bytes
    scales: _containers.RepeatedScalarFieldContainer[float]
    offsets: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, data: _Optional[bytes] = ..., key: _Optional[bytes] = ..., scales: _Optional[_Iterable[float]] = ..., offsets: _Optional[_Iterable[float]] = ...) -> None: ...

class SendTileResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ImageSpan(_message.Message):
    __slots__ = ("key", "start", "height", "width")
    KEY_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    start: int
    height: int
    width: int
    def __init__(self, key: _Optional[bytes] = ..., start: _Optional[int] = ..., height: _Optional[int] = ..., width: _Optional[int] = ...) -> None: ...

class Rates(_message.Message):
    __slots__ = ("step", "decode_token", "decode_key", "prompt_token", "prompt_key")
    STEP_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    DECODE_KEY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_FIELD_NUMBER: _ClassVar[int]
    PROMPT_KEY_FIELD_NUMBER: _ClassVar[int]
    step: float
    decode_token: float
    decode_key: float
    prompt_token: float
    prompt_key: float
    def __init__(self, step: _Optional[float] = ..., decode_token: _Optional[float] = ..., decode_key: _Optional[float] = ..., prompt_token: _Optional[float] = ..., prompt_key: _Optional[float] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("busy_seconds", "prompt_seconds", "decode_seconds", "busy_share")
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SHARE_FIELD_NUMBER: _ClassVar[int]
    busy_seconds: float
    prompt_seconds: float
    decode_seconds: float
    busy_share: float
    def __init__(self, busy_seconds: _Optional[float] = ..., prompt_seconds: _Optional[float] = ..., decode_seconds: _Optional[float] = ..., busy_share: _Optional[float] = ...) -> None: ...

class TierUsage(_message.Message):
    __slots__ = ("host_bytes", "host_capacity_bytes", "storage_bytes", "storage_capacity_bytes")
    HOST_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOST_CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORAGE_CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    host_bytes: int
    host_capacity_bytes: int
    storage_bytes: int
    storage_capacity_bytes: int
    def __init__(self, host_bytes: _Optional[int] = ..., host_capacity_bytes: _Optional[int] = ..., storage_bytes: _Optional[int] = ..., storage_capacity_bytes: _Optional[int] = ...) -> None: ...

class SetRoleRequest(_message.Message):
    __slots__ = ("role",)
    ROLE_FIELD_NUMBER: _ClassVar[int]
    role: str
    def __init__(self, role: _Optional[str] = ...) -> None: ...

class SetRoleResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Precedence(_message.Message):
    __slots__ = ("tenant", "priority")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    priority: float
    def __init__(self, tenant: _Optional[str] = ..., priority: _Optional[float] = ...) -> None: ...

class Adapter(_message.Message):
    __slots__ = ("name", "path", "digest", "stamp", "at_start", "problem")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    AT_START_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    path: str
    digest: str
    stamp: float
    at_start: bool
    problem: str
    def __init__(self, name: _Optional[str] = ..., path: _Optional[str] = ..., digest: _Optional[str] = ..., stamp: _Optional[float] = ..., at_start: bool = ..., problem: _Optional[str] = ...) -> None: ...

class SetAdapterRequest(_message.Message):
    __slots__ = ("adapter",)
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    adapter: Adapter
    def __init__(self, adapter: _Optional[_Union[Adapter, _Mapping]] = ...) -> None: ...

class SetAdapterResponse(_message.Message):
    __slots__ = ("adapter",)
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    adapter: Adapter
    def __init__(self, adapter: _Optional[_Union[Adapter, _Mapping]] = ...) -> None: ...

class RetainRequest(_message.Message):
    __slots__ = ("paths",)
    class PathsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PATHS_FIELD_NUMBER: _ClassVar[int]
    paths: _containers.ScalarMap[str, str]
    def __init__(self, paths: _Optional[_Mapping[str, str]] = ...) -> None: ...

class RetainResponse(_message.Message):
    __slots__ = ("problems",)
    class ProblemsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    problems: _containers.ScalarMap[str, str]
    def __init__(self, problems: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("waiting", "running", "backlog_tokens", "retained_pages", "backlog_seconds", "stream_step_seconds", "prompt_share")
    WAITING_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RETAINED_PAGES_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STREAM_STEP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SHARE_FIELD_NUMBER: _ClassVar[int]
    waiting: int
    running: int
    backlog_tokens: int
    retained_pages: int
    backlog_seconds: float
    stream_step_seconds: float
    prompt_share: float
    def __init__(self, waiting: _Optional[int] = ..., running: _Optional[int] = ..., backlog_tokens: _Optional[int] = ..., retained_pages: _Optional[int] = ..., backlog_seconds: _Optional[float] = ..., stream_step_seconds: _Optional[float] = ..., prompt_share: _Optional[float] = ...) -> None: ...

class Totals(_message.Message):
    __slots__ = ("cache_tokens", "peer_tokens", "computed_tokens", "generated_tokens", "preemptions", "drafted_tokens", "accepted_tokens", "host_tokens", "storage_tokens", "encoded_tokens", "pixel_bytes")
    CACHE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PEER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STORAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENCODED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PIXEL_BYTES_FIELD_NUMBER: _ClassVar[int]
    cache_tokens: int
    peer_tokens: int
    computed_tokens: int
    generated_tokens: int
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    host_tokens: int
    storage_tokens: int
    encoded_tokens: int
    pixel_bytes: int
    def __init__(self, cache_tokens: _Optional[int] = ..., peer_tokens: _Optional[int] = ..., computed_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., host_tokens: _Optional[int] = ..., storage_tokens: _Optional[int] = ..., encoded_tokens: _Optional[int] = ..., pixel_bytes: _Optional[int] = ...) -> None: ...

class Transfers(_message.Message):
    __slots__ = ("bytes", "seconds", "failures", "bytes_per_second")
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    seconds: float
    failures: int
    bytes_per_second: float
    def __init__(self, bytes: _Optional[int] = ..., seconds: _Optional[float] = ..., failures: _Optional[int] = ..., bytes_per_second: _Optional[float] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("follows_roles", "gateway_id")
    FOLLOWS_ROLES_FIELD_NUMBER: _ClassVar[int]
    GATEWAY_ID_FIELD_NUMBER: _ClassVar[int]
    follows_roles: bool
    gateway_id: int
    def __init__(self, follows_roles: bool = ..., gateway_id: _Optional[int] = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("number", "info", "snapshot", "added", "removed")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    ADDED_FIELD_NUMBER: _ClassVar[int]
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    number: int
    info: InfoResponse
    snapshot: bool
    added: _containers.RepeatedScalarFieldContainer[bytes]
    removed: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, number: _Optional[int] = ..., info: _Optional[_Union[InfoResponse, _Mapping]] = ..., snapshot: bool = ..., added: _Optional[_Iterable[bytes]] = ..., removed: _Optional[_Iterable[bytes]] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FlushResponse(_message.Message):
    __slots__ = ("pages",)
    PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: int
    def __init__(self, pages: _Optional[int] = ...) -> None: ...

class PageCounts(_message.Message):
    __slots__ = ("free", "cached", "held", "quarantined", "total")
    FREE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    free: int
    cached: int
    held: int
    quarantined: int
    total: int
    def __init__(self, free: _Optional[int] = ..., cached: _Optional[int] = ..., held: _Optional[int] = ..., quarantined: _Optional[int] = ..., total: _Optional[int] = ...) -> None: ...

class GenerateRequest(_message.Message):
    __slots__ = ("submit", "cancel", "release")
    SUBMIT_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    submit: Submit
    cancel: Cancel
    release: Retention
    def __init__(self, submit: _Optional[_Union[Submit, _Mapping]] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., release: _Optional[_Union[Retention, _Mapping]] = ...) -> None: ...

class Submit(_message.Message):
    __slots__ = ("prompt", "namespace", "branches", "grammars", "sources", "timeout_seconds", "context", "retention", "adapter", "job", "reads_plain_tokens", "precedence", "images")
    class ContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    BRANCHES_FIELD_NUMBER: _ClassVar[int]
    GRAMMARS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    RETENTION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    READS_PLAIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRECEDENCE_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    prompt: _containers.RepeatedScalarFieldContainer[int]
    namespace: bytes
    branches: _containers.RepeatedCompositeFieldContainer[Branch]
    grammars: _containers.RepeatedCompositeFieldContainer[Grammar]
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    timeout_seconds: float
    context: _containers.ScalarMap[str, str]
    retention: Retention
    adapter: str
    job: int
    reads_plain_tokens: bool
    precedence: Precedence
    images: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    def __init__(self, prompt: _Optional[_Iterable[int]] = ..., namespace: _Optional[bytes] = ..., branches: _Optional[_Iterable[_Union[Branch, _Mapping]]] = ..., grammars: _Optional[_Iterable[_Union[Grammar, _Mapping]]] = ..., sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ..., timeout_seconds: _Optional[float] = ..., context: _Optional[_Mapping[str, str]] = ..., retention: _Optional[_Union[Retention, _Mapping]] = ..., adapter: _Optional[str] = ..., job: _Optional[int] = ..., reads_plain_tokens: bool = ..., precedence: _Optional[_Union[Precedence, _Mapping]] = ..., images: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ...) -> None: ...

class Retention(_message.Message):
    __slots__ = ("program", "seconds")
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    program: str
    seconds: float
    def __init__(self, program: _Optional[str] = ..., seconds: _Optional[float] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("address", "cached_tokens", "lenders", "min_tokens")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LENDERS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    address: str
    cached_tokens: int
    lenders: _containers.RepeatedCompositeFieldContainer[Source]
    min_tokens: int
    def __init__(self, address: _Optional[str] = ..., cached_tokens: _Optional[int] = ..., lenders: _Optional[_Iterable[_Union[Source, _Mapping]]] = ..., min_tokens: _Optional[int] = ...) -> None: ...

class Branch(_message.Message):
    __slots__ = ("id", "output", "params", "scoring", "shared_tokens", "suffix", "grammar", "images")
    ID_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    SHARED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SUFFIX_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    id: int
    output: _containers.RepeatedScalarFieldContainer[int]
    params: Params
    scoring: Scoring
    shared_tokens: int
    suffix: _containers.RepeatedScalarFieldContainer[int]
    grammar: int
    images: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    def __init__(self, id: _Optional[int] = ..., output: _Optional[_Iterable[int]] = ..., params: _Optional[_Union[Params, _Mapping]] = ..., scoring: _Optional[_Union[Scoring, _Mapping]] = ..., shared_tokens: _Optional[int] = ..., suffix: _Optional[_Iterable[int]] = ..., grammar: _Optional[int] = ..., images: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ...) -> None: ...

class Params(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_p", "top_k", "seed", "end_tokens", "min_p", "min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "top_logprobs", "allowed_tokens", "banned_sequences", "thought_limit")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BANNED_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    THOUGHT_LIMIT_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    seed: int
    end_tokens: _containers.RepeatedScalarFieldContainer[int]
    min_p: float
    min_tokens: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    top_logprobs: int
    allowed_tokens: TokenList
    banned_sequences: _containers.RepeatedCompositeFieldContainer[TokenList]
    thought_limit: ThoughtLimit
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., seed: _Optional[int] = ..., end_tokens: _Optional[_Iterable[int]] = ..., min_p: _Optional[float] = ..., min_tokens: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., top_logprobs: _Optional[int] = ..., allowed_tokens: _Optional[_Union[TokenList, _Mapping]] = ..., banned_sequences: _Optional[_Iterable[_Union[TokenList, _Mapping]]] = ..., thought_limit: _Optional[_Union[ThoughtLimit, _Mapping]] = ...) -> None: ...

class TokenList(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ThoughtLimit(_message.Message):
    __slots__ = ("max_tokens", "opening", "closing", "endings")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    CLOSING_FIELD_NUMBER: _ClassVar[int]
    ENDINGS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    opening: _containers.RepeatedScalarFieldContainer[int]
    closing: _containers.RepeatedScalarFieldContainer[int]
    endings: _containers.RepeatedCompositeFieldContainer[TokenList]
    def __init__(self, max_tokens: _Optional[int] = ..., opening: _Optional[_Iterable[int]] = ..., closing: _Optional[_Iterable[int]] = ..., endings: _Optional[_Iterable[_Union[TokenList, _Mapping]]] = ...) -> None: ...

class Grammar(_message.Message):
    __slots__ = ("rules", "parts", "backend")
    RULES_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    rules: str
    parts: _containers.RepeatedCompositeFieldContainer[GrammarPart]
    backend: str
    def __init__(self, rules: _Optional[str] = ..., parts: _Optional[_Iterable[_Union[GrammarPart, _Mapping]]] = ..., backend: _Optional[str] = ...) -> None: ...

class GrammarPart(_message.Message):
    __slots__ = ("kind", "source", "field")
    KIND_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    kind: str
    source: str
    field: str
    def __init__(self, kind: _Optional[str] = ..., source: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...

class Scoring(_message.Message):
    __slots__ = ("start", "targets", "top_logprobs")
    START_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    start: int
    targets: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: int
    def __init__(self, start: _Optional[int] = ..., targets: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[int] = ...) -> None: ...

class Score(_message.Message):
    __slots__ = ("id", "logprob", "top_ids", "top_logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: int
    def __init__(self, id: _Optional[int] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("outputs", "plain_tokens")
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PLAIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[Output]
    plain_tokens: PlainTokens
    def __init__(self, outputs: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., plain_tokens: _Optional[_Union[PlainTokens, _Mapping]] = ...) -> None: ...

class PlainTokens(_message.Message):
    __slots__ = ("branch_ids", "ids", "logprobs", "untraced_ms")
    BRANCH_IDS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    UNTRACED_MS_FIELD_NUMBER: _ClassVar[int]
    branch_ids: _containers.RepeatedScalarFieldContainer[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedScalarFieldContainer[float]
    untraced_ms: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, branch_ids: _Optional[_Iterable[int]] = ..., ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[float]] = ..., untraced_ms: _Optional[_Iterable[float]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("id", "token", "error", "plain_tokens_before")
    ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    PLAIN_TOKENS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    id: int
    token: Token
    error: Error
    plain_tokens_before: int
    def __init__(self, id: _Optional[int] = ..., token: _Optional[_Union[Token, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., plain_tokens_before: _Optional[int] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("id", "logprob", "finish", "trace", "top_ids", "top_logprobs", "prompt_scores")
    ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    FINISH_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    TOP_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SCORES_FIELD_NUMBER: _ClassVar[int]
    id: int
    logprob: float
    finish: str
    trace: Trace
    top_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    prompt_scores: _containers.RepeatedCompositeFieldContainer[Score]
    def __init__(self, id: _Optional[int] = ..., logprob: _Optional[float] = ..., finish: _Optional[str] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., top_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ..., prompt_scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("cached", "computed", "transferred", "queue_ms", "prefill_ms", "transfer_ms", "decode_ms", "drafted", "accepted", "cached_host", "cached_storage", "recomputed", "image_tokens", "encode_ms")
    CACHED_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    TRANSFERRED_FIELD_NUMBER: _ClassVar[int]
    QUEUE_MS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_MS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_MS_FIELD_NUMBER: _ClassVar[int]
    DECODE_MS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    CACHED_HOST_FIELD_NUMBER: _ClassVar[int]
    CACHED_STORAGE_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_FIELD_NUMBER: _ClassVar[int]
    IMAGE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENCODE_MS_FIELD_NUMBER: _ClassVar[int]
    cached: int
    computed: int
    transferred: int
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    decode_ms: float
    drafted: int
    accepted: int
    cached_host: int
    cached_storage: int
    recomputed: int
    image_tokens: int
    encode_ms: float
    def __init__(self, cached: _Optional[int] = ..., computed: _Optional[int] = ..., transferred: _Optional[int] = ..., queue_ms: _Optional[float] = ..., prefill_ms: _Optional[float] = ..., transfer_ms: _Optional[float] = ..., decode_ms: _Optional[float] = ..., drafted: _Optional[int] = ..., accepted: _Optional[int] = ..., cached_host: _Optional[int] = ..., cached_storage: _Optional[int] = ..., recomputed: _Optional[int] = ..., image_tokens: _Optional[int] = ..., encode_ms: _Optional[float] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("grpc_status", "message", "field")
    GRPC_STATUS_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIELD_FIELD_NUMBER: _ClassVar[int]
    grpc_status: str
    message: str
    field: str
    def __init__(self, grpc_status: _Optional[str] = ..., message: _Optional[str] = ..., field: _Optional[str] = ...) -> None: ...

class EmbedRequest(_message.Message):
    __slots__ = ("prompt", "namespace", "adapter", "context", "job", "pooling", "precedence")
    class ContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    PRECEDENCE_FIELD_NUMBER: _ClassVar[int]
    prompt: _containers.RepeatedScalarFieldContainer[int]
    namespace: bytes
    adapter: str
    context: _containers.ScalarMap[str, str]
    job: int
    pooling: Pooling
    precedence: Precedence
    def __init__(self, prompt: _Optional[_Iterable[int]] = ..., namespace: _Optional[bytes] = ..., adapter: _Optional[str] = ..., context: _Optional[_Mapping[str, str]] = ..., job: _Optional[int] = ..., pooling: _Optional[_Union[Pooling, _Mapping]] = ..., precedence: _Optional[_Union[Precedence, _Mapping]] = ...) -> None: ...

class Pooling(_message.Message):
    __slots__ = ("mode", "start", "label_tokens")
    MODE_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    LABEL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    mode: str
    start: int
    label_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, mode: _Optional[str] = ..., start: _Optional[int] = ..., label_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class EmbedResponse(_message.Message):
    __slots__ = ("values", "trace", "error")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    trace: Trace
    error: Error
    def __init__(self, values: _Optional[bytes] = ..., trace: _Optional[_Union[Trace, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("open", "wait", "confirm")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    open: Open
    wait: Wait
    confirm: Confirm
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., wait: _Optional[_Union[Wait, _Mapping]] = ..., confirm: _Optional[_Union[Confirm, _Mapping]] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("tokens", "namespace", "have_tokens", "fingerprint", "known_boot_id", "scoring", "cached_only", "lenders", "context", "adapter", "snapshot_places", "precedence", "images")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ContextEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    HAVE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    KNOWN_BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    SCORING_FIELD_NUMBER: _ClassVar[int]
    CACHED_ONLY_FIELD_NUMBER: _ClassVar[int]
    LENDERS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_PLACES_FIELD_NUMBER: _ClassVar[int]
    PRECEDENCE_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    namespace: bytes
    have_tokens: int
    fingerprint: _containers.ScalarMap[str, str]
    known_boot_id: str
    scoring: Scoring
    cached_only: bool
    lenders: _containers.RepeatedCompositeFieldContainer[Source]
    context: _containers.ScalarMap[str, str]
    adapter: str
    snapshot_places: _containers.RepeatedScalarFieldContainer[int]
    precedence: Precedence
    images: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., namespace: _Optional[bytes] = ..., have_tokens: _Optional[int] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., known_boot_id: _Optional[str] = ..., scoring: _Optional[_Union[Scoring, _Mapping]] = ..., cached_only: bool = ..., lenders: _Optional[_Iterable[_Union[Source, _Mapping]]] = ..., context: _Optional[_Mapping[str, str]] = ..., adapter: _Optional[str] = ..., snapshot_places: _Optional[_Iterable[int]] = ..., precedence: _Optional[_Union[Precedence, _Mapping]] = ..., images: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ...) -> None: ...

class Wait(_message.Message):
    __slots__ = ("snapshot_places",)
    SNAPSHOT_PLACES_FIELD_NUMBER: _ClassVar[int]
    snapshot_places: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, snapshot_places: _Optional[_Iterable[int]] = ...) -> None: ...

class Confirm(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PrefillResponse(_message.Message):
    __slots__ = ("pool", "pages", "end_tokens", "cached_tokens", "queue_seconds", "scores", "tier_tokens", "parallel", "recomputed_tokens", "state_pages", "encode_seconds")
    class TierTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class StatePagesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    POOL_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    END_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    TIER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
    ENCODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    pool: Pool
    pages: _containers.RepeatedScalarFieldContainer[int]
    end_tokens: int
    cached_tokens: int
    queue_seconds: float
    scores: _containers.RepeatedCompositeFieldContainer[Score]
    tier_tokens: _containers.ScalarMap[str, int]
    parallel: str
    recomputed_tokens: int
    state_pages: _containers.ScalarMap[int, int]
    encode_seconds: float
    def __init__(self, pool: _Optional[_Union[Pool, _Mapping]] = ..., pages: _Optional[_Iterable[int]] = ..., end_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., queue_seconds: _Optional[float] = ..., scores: _Optional[_Iterable[_Union[Score, _Mapping]]] = ..., tier_tokens: _Optional[_Mapping[str, int]] = ..., parallel: _Optional[str] = ..., recomputed_tokens: _Optional[int] = ..., state_pages: _Optional[_Mapping[int, int]] = ..., encode_seconds: _Optional[float] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ("boot_id", "pages", "shards", "state_pages")
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    STATE_PAGES_FIELD_NUMBER: _ClassVar[int]
    boot_id: str
    pages: int
    shards: _containers.RepeatedCompositeFieldContainer[Shard]
    state_pages: int
    def __init__(self, boot_id: _Optional[str] = ..., pages: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[Shard, _Mapping]]] = ..., state_pages: _Optional[int] = ...) -> None: ...

class Shard(_message.Message):
    __slots__ = ("agent_name", "agent_metadata", "address", "gpu", "first_head", "heads", "first_layer", "layers", "tcp_address", "tcp_key", "sections", "state_sections", "state_offset")
    AGENT_NAME_FIELD_NUMBER: _ClassVar[int]
    AGENT_METADATA_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    FIRST_HEAD_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    TCP_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TCP_KEY_FIELD_NUMBER: _ClassVar[int]
    SECTIONS_FIELD_NUMBER: _ClassVar[int]
    STATE_SECTIONS_FIELD_NUMBER: _ClassVar[int]
    STATE_OFFSET_FIELD_NUMBER: _ClassVar[int]
    agent_name: str
    agent_metadata: bytes
    address: int
    gpu: int
    first_head: int
    heads: int
    first_layer: int
    layers: int
    tcp_address: str
    tcp_key: bytes
    sections: _containers.RepeatedCompositeFieldContainer[Section]
    state_sections: _containers.RepeatedCompositeFieldContainer[Section]
    state_offset: int
    def __init__(self, agent_name: _Optional[str] = ..., agent_metadata: _Optional[bytes] = ..., address: _Optional[int] = ..., gpu: _Optional[int] = ..., first_head: _Optional[int] = ..., heads: _Optional[int] = ..., first_layer: _Optional[int] = ..., layers: _Optional[int] = ..., tcp_address: _Optional[str] = ..., tcp_key: _Optional[bytes] = ..., sections: _Optional[_Iterable[_Union[Section, _Mapping]]] = ..., state_sections: _Optional[_Iterable[_Union[Section, _Mapping]]] = ..., state_offset: _Optional[int] = ...) -> None: ...

class Section(_message.Message):
    __slots__ = ("first_head", "heads", "first_layer", "layers", "unit_bytes")
    FIRST_HEAD_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    FIRST_LAYER_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    UNIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    first_head: int
    heads: int
    first_layer: int
    layers: int
    unit_bytes: int
    def __init__(self, first_head: _Optional[int] = ..., heads: _Optional[int] = ..., first_layer: _Optional[int] = ..., layers: _Optional[int] = ..., unit_bytes: _Optional[int] = ...) -> None: ...

class AttendRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AttendResponse(_message.Message):
    __slots__ = ("shard",)
    SHARD_FIELD_NUMBER: _ClassVar[int]
    shard: Shard
    def __init__(self, shard: _Optional[_Union[Shard, _Mapping]] = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("peer",)
    PEER_FIELD_NUMBER: _ClassVar[int]
    peer: Pool
    def __init__(self, peer: _Optional[_Union[Pool, _Mapping]] = ...) -> None: ...

class ConnectResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DisconnectRequest(_message.Message):
    __slots__ = ("boot_id",)
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    boot_id: str
    def __init__(self, boot_id: _Optional[str] = ...) -> None: ...

class DisconnectResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("boot_id", "theirs", "ours", "states")
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    THEIRS_FIELD_NUMBER: _ClassVar[int]
    OURS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    boot_id: str
    theirs: _containers.RepeatedScalarFieldContainer[int]
    ours: _containers.RepeatedScalarFieldContainer[int]
    states: bool
    def __init__(self, boot_id: _Optional[str] = ..., theirs: _Optional[_Iterable[int]] = ..., ours: _Optional[_Iterable[int]] = ..., states: bool = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("bytes",)
    BYTES_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    def __init__(self, bytes: _Optional[int] = ...) -> None: ...

class MeasureRequest(_message.Message):
    __slots__ = ("boot_id",)
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    boot_id: str
    def __init__(self, boot_id: _Optional[str] = ...) -> None: ...

class MeasureResponse(_message.Message):
    __slots__ = ("bytes_per_second", "is_direct")
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    IS_DIRECT_FIELD_NUMBER: _ClassVar[int]
    bytes_per_second: float
    is_direct: bool
    def __init__(self, bytes_per_second: _Optional[float] = ..., is_direct: bool = ...) -> None: ...

class LoadRequest(_message.Message):
    __slots__ = ("tier", "namespace", "names", "pages", "rival_seconds", "states")
    TIER_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    RIVAL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    tier: str
    namespace: bytes
    names: _containers.RepeatedScalarFieldContainer[bytes]
    pages: _containers.RepeatedScalarFieldContainer[int]
    rival_seconds: float
    states: bool
    def __init__(self, tier: _Optional[str] = ..., namespace: _Optional[bytes] = ..., names: _Optional[_Iterable[bytes]] = ..., pages: _Optional[_Iterable[int]] = ..., rival_seconds: _Optional[float] = ..., states: bool = ...) -> None: ...

class FindRequest(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, names: _Optional[_Iterable[bytes]] = ...) -> None: ...

class FindResponse(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, names: _Optional[_Iterable[bytes]] = ...) -> None: ...

class LoadResponse(_message.Message):
    __slots__ = ("pages", "foreign")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    FOREIGN_FIELD_NUMBER: _ClassVar[int]
    pages: int
    foreign: bool
    def __init__(self, pages: _Optional[int] = ..., foreign: bool = ...) -> None: ...

class StageRequest(_message.Message):
    __slots__ = ("names", "pages", "foreign_pages", "states")
    NAMES_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    FOREIGN_PAGES_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[bytes]
    pages: _containers.RepeatedScalarFieldContainer[int]
    foreign_pages: _containers.RepeatedScalarFieldContainer[int]
    states: bool
    def __init__(self, names: _Optional[_Iterable[bytes]] = ..., pages: _Optional[_Iterable[int]] = ..., foreign_pages: _Optional[_Iterable[int]] = ..., states: bool = ...) -> None: ...

class StageResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class KeepRequest(_message.Message):
    __slots__ = ("namespace", "names", "states")
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    namespace: bytes
    names: _containers.RepeatedScalarFieldContainer[bytes]
    states: bool
    def __init__(self, namespace: _Optional[bytes] = ..., names: _Optional[_Iterable[bytes]] = ..., states: bool = ...) -> None: ...

class KeepResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TiersRequest(_message.Message):
    __slots__ = ("clear_host",)
    CLEAR_HOST_FIELD_NUMBER: _ClassVar[int]
    clear_host: bool
    def __init__(self, clear_host: bool = ...) -> None: ...

class TiersResponse(_message.Message):
    __slots__ = ("writing", "usage")
    WRITING_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    writing: bool
    usage: TierUsage
    def __init__(self, writing: bool = ..., usage: _Optional[_Union[TierUsage, _Mapping]] = ...) -> None: ...

class LoadAdapterRequest(_message.Message):
    __slots__ = ("path",)
    PATH_FIELD_NUMBER: _ClassVar[int]
    path: str
    def __init__(self, path: _Optional[str] = ...) -> None: ...

class LoadAdapterResponse(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: str
    def __init__(self, digest: _Optional[str] = ...) -> None: ...

class KeepAdaptersRequest(_message.Message):
    __slots__ = ("digests",)
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, digests: _Optional[_Iterable[str]] = ...) -> None: ...

class KeepAdaptersResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
