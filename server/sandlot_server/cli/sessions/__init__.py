"""`sandlot sessions`: inspects and controls the sessions of a running server."""

import typer

from sandlot_server.cli.sessions import answering, changes, controlling, copying, reading

app = typer.Typer(
    help="Inspect and control the sessions of the server at SANDLOT_ADDRESS, or on this machine."
)
app.command("list")(reading.list_sessions)
app.command()(reading.show)
app.command()(reading.watch)
app.command()(answering.approve)
app.command()(answering.deny)
app.command()(answering.answer)
app.command()(answering.reply)
app.command()(controlling.steer)
app.command()(controlling.cancel)
app.command()(controlling.suspend)
app.command()(controlling.update)
app.command()(controlling.compact)
app.command()(changes.diff)
app.command()(changes.rewind)
app.command()(copying.fork)
app.command()(copying.export)
app.command("import")(copying.import_session)
app.command()(controlling.delete)
