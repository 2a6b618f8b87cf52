"""The span of a model request."""

from collections.abc import Awaitable

from ..ports.model import Model, ModelReply, ModelRequest
from ..ports.tracing import Ended, Place, Tracer, Work
from .job import Job
from .meter import Meter


def generate(job: Job, model: Model, request: ModelRequest, meter: Meter) -> Awaitable[ModelReply]:
    """`model.generate`, in a span if the runtime is traced."""
    if (tracer := job.services.settings.tracer) is None:
        return model.generate(request, meter)
    place = Place(job.session_id, job.turn.id if job.turn else None, job.state.listing.incognito)
    return _traced(tracer, place, model, request, meter)


async def _traced(
    tracer: Tracer, place: Place, model: Model, request: ModelRequest, meter: Meter
) -> ModelReply:
    span = tracer.start(Work("request", model.name, place, request))
    leave = span.enter()
    try:
        reply = await model.generate(request, meter)
    except BaseException as error:
        span.end(Ended.by(error, meter.retried + meter.spent()))
        raise
    finally:
        leave()
    meter.answered = True  # so that its usage is not estimated
    span.end(Ended("ok", output=reply, usage=meter.retried + meter.spent()))
    return reply
