"""A profile's examples: those of the config file, and turns that were marked as good."""

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, ResourceExhausted
from sandlot_server.scoping import bare, project_of, scoped
from sandlot_server.settings.profiles.library import DEFAULT_EXAMPLES
from sandlot_server.settings.profiles.similarity import most_similar
from sandlot_server.store.contract import Store

MAX_MARKED = 500  # for a profile; every turn reads them all
MAX_MARKED_CHARS = 8_000


async def all_of(store: Store, project: str, profile: pb.Profile) -> list[pb.Example]:
    return [
        *profile.examples,
        *(pb.Example.FromString(data) for _, data in await _marked(store, _kind(project, profile.id))),
    ]


async def mark(store: Store, session: pb.Session, turn: pb.Turn, *, remove: bool) -> None:
    if not session.profile:
        raise FailedPrecondition(
            "NO_PROFILE", "Examples belong to a profile, and the session has none. Create it with `profile`."
        )
    kind, key = _kind(project_of(session.id), session.profile), f"{session.id}/{turn.id}"
    if remove:
        await store.delete_record(kind, key)
        return
    example = pb.Example(
        prompt=turn.prompt, answer=turn.output_text, session_id=bare(session.id), turn_id=turn.id
    )
    if turn.stop_reason != pb.Turn.COMPLETED or not example.answer.strip():
        raise FailedPrecondition("NOT_AN_EXAMPLE", "Only a turn that completed with an answer can be marked.")
    if len(example.prompt) + len(example.answer) > MAX_MARKED_CHARS:
        raise FailedPrecondition(
            "NOT_AN_EXAMPLE",
            f"An example's prompt and answer may have {MAX_MARKED_CHARS} characters. Mark a shorter turn.",
        )
    if len({other for other, _ in await _marked(store, kind)} | {key}) > MAX_MARKED:
        raise ResourceExhausted(
            "TOO_MANY_EXAMPLES", f"The profile has {MAX_MARKED} marked turns. Take a mark back first."
        )
    await store.put_record(kind, key, example.SerializeToString())


async def forget(store: Store, session: pb.Session) -> None:
    kind = _kind(project_of(session.id), session.profile)
    for key, _ in await _marked(store, kind) if session.profile else ():
        if key.startswith(f"{session.id}/"):
            await store.delete_record(kind, key)


async def most_alike(
    store: Store, project: str, profile: pb.Profile | None, turn: pb.Turn
) -> dict[str, pb.Example]:
    """Those to show before a prompt, by their names."""
    if turn.HasField("examples"):
        base = profile or pb.Profile(max_examples=DEFAULT_EXAMPLES)
        given = [pb.Example(prompt=each.prompt, answer=each.answer) for each in turn.examples.pairs]
        profile = pb.Profile(id=base.id, max_examples=base.max_examples, examples=given)
    if not (profile and profile.max_examples and (known := await all_of(store, project, profile))):
        return {}
    tasks = [example.prompt for example in known]
    best = await anyio.to_thread.run_sync(most_similar, turn.prompt, tasks, profile.max_examples)
    return {known[at].turn_id or f"examples[{at}]": known[at] for at in best}


async def _marked(store: Store, kind: str) -> list[tuple[str, bytes]]:
    return list(await store.list_records(kind, limit=2 * MAX_MARKED))


def _kind(project: str, profile_id: str) -> str:
    return f"example/{scoped(project, profile_id)}"
