"""The HTTP status of each error."""

from greenroom import actors, bus, client, kernel

STATUS: dict[type[bus.GreenroomError], int] = {
    bus.GreenroomError: 400,
    client.AccessDenied: 401,
    client.Forbidden: 403,
    kernel.SessionNotFound: 404,
    actors.AgentNotFound: 404,
    actors.ApprovalNotFound: 404,
    actors.MessageNotFound: 404,
    actors.QuestionNotFound: 404,
    actors.TurnNotFound: 404,
    actors.TurnTimeout: 408,
    kernel.SessionExists: 409,
    kernel.SessionDamaged: 409,
    actors.KeyConflict: 409,
    actors.SessionArchived: 409,
    actors.SessionBusy: 409,
    actors.SessionClosed: 409,
    actors.SessionQuarantined: 409,
    bus.SubscriptionBusy: 409,
    client.ReplyLost: 409,
    kernel.LimitExceeded: 413,
    kernel.MailboxFull: 429,
    actors.QuotaExceeded: 429,
    actors.ModelError: 502,
    bus.RuntimeStopped: 503,
    kernel.ActorFailed: 503,
    kernel.JournalError: 503,
}


def status_of(error: bus.GreenroomError) -> int:
    return next(STATUS[kind] for kind in type(error).__mro__ if kind in STATUS)
