"""The session and tool actors, their messages, and the ports that plugins implement or receive."""

from . import events
from .handles.session import Session
from .handles.sessions import Sessions
from .handles.turn import Turn
from .ports import tracing
from .ports.agent import Agent, Compaction, Loop, Reply, Step
from .ports.capacity import Capacity
from .ports.hooks import Deny, Hook, Rewrite
from .ports.model import (
    ContextOverflow,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    ModelStream,
    ModelUnavailable,
    Provider,
    ToolSpec,
)
from .ports.results import RunOutput, ToolOutput
from .ports.runs import RunLog
from .ports.session import SessionCalls
from .ports.tools import Context, DurableContext, Tool, Toolset
from .rules.listing import SessionView
from .tools.actor_classes import DurableActor, tool_actor
from .tools.decorator import tool
from .tools.methods import actor_tools
from .values.errors import (
    AgentNotFound,
    ApprovalNotFound,
    CallDenied,
    InputDenied,
    KeyConflict,
    MessageNotFound,
    OutcomeUnknown,
    QuestionNotFound,
    QuotaExceeded,
    SessionArchived,
    SessionBusy,
    SessionClosed,
    SessionQuarantined,
    StateMismatch,
    ToolError,
    TurnFailed,
    TurnNotFound,
    TurnTimeout,
)
from .values.history import last_rounds, tokens_used
from .values.ids import child_id, is_child_id, parse_child_id
from .values.messages import (
    Document,
    Image,
    Message,
    Outcome,
    Part,
    Price,
    ProviderBlock,
    Reasoning,
    Role,
    Text,
    ToolCall,
    ToolResult,
    Usage,
    estimate_tokens,
)
from .values.options import Budget, ClientTool, Sampling, TurnOptions
from .values.quotas import Quota
from .values.records import (
    Approval,
    Closing,
    MemoryEntry,
    Page,
    Question,
    Restoration,
    SessionInfo,
    Status,
    Summary,
    Timer,
    Todo,
    TurnResult,
    Wait,
)
from .values.retention import Retention
from .values.showing import shown
from .values.types import codec_for

__all__ = [
    "Agent",
    "AgentNotFound",
    "Approval",
    "ApprovalNotFound",
    "Budget",
    "CallDenied",
    "Capacity",
    "ClientTool",
    "Closing",
    "Compaction",
    "Context",
    "ContextOverflow",
    "Deny",
    "Document",
    "DurableActor",
    "DurableContext",
    "Hook",
    "Image",
    "InputDenied",
    "KeyConflict",
    "Loop",
    "MemoryEntry",
    "Message",
    "MessageNotFound",
    "Model",
    "ModelError",
    "ModelReply",
    "ModelRequest",
    "ModelStream",
    "ModelUnavailable",
    "Outcome",
    "OutcomeUnknown",
    "Page",
    "Part",
    "Price",
    "Provider",
    "ProviderBlock",
    "Question",
    "QuestionNotFound",
    "Quota",
    "QuotaExceeded",
    "Reasoning",
    "Reply",
    "Restoration",
    "Retention",
    "Rewrite",
    "Role",
    "RunLog",
    "RunOutput",
    "Sampling",
    "Session",
    "SessionArchived",
    "SessionBusy",
    "SessionCalls",
    "SessionClosed",
    "SessionInfo",
    "SessionQuarantined",
    "SessionView",
    "Sessions",
    "StateMismatch",
    "Status",
    "Step",
    "Summary",
    "Text",
    "Timer",
    "Todo",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolOutput",
    "ToolResult",
    "ToolSpec",
    "Toolset",
    "Turn",
    "TurnFailed",
    "TurnNotFound",
    "TurnOptions",
    "TurnResult",
    "TurnTimeout",
    "Usage",
    "Wait",
    "actor_tools",
    "child_id",
    "codec_for",
    "estimate_tokens",
    "events",
    "is_child_id",
    "last_rounds",
    "parse_child_id",
    "shown",
    "tokens_used",
    "tool",
    "tool_actor",
    "tracing",
]
