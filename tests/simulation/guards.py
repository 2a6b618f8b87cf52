"""The simulation's guardrails. They remove one mark, which nothing stored or published may hold."""

from greenroom import Deny, Hook, Rewrite

MARK = "!venom"


def tainted(life, text, chance=0.3):
    return text + MARK * ("guardrails" in life.features and life.random.random() < chance)


async def screen(subject, context):
    life, text = context.deps, getattr(subject, "text", subject)
    await life.pause()
    if MARK not in text:
        return None
    if (chance := life.random.random()) < 0.05:
        raise ValueError(text)
    return Deny("it is marked") if chance < 0.15 else Rewrite(text.replace(MARK, ""))


async def check_request(request, context):
    life = context.deps
    life.record.require(MARK not in repr(request), "what a hook removes is gone", request)
    await life.pause()
    return Deny("not now") if life.random.random() < 0.03 else None


HOOKS = [
    *(Hook(point, screen) for point in ("on_input", "on_result", "on_output")),
    Hook("before_model", check_request),
]
