"""`sandlot sessions`: inspects and controls sessions."""

from sandlot_server.cli.parsing import Group
from sandlot_server.cli.sessions import answering, changes, controlling, copying, reading

app = Group(help="Inspect and control the sessions at SANDLOT_ADDRESS, or else those on this machine.")
app.add("list")(reading.list_sessions)
app.add()(reading.show)
app.add()(reading.watch)
app.add()(answering.approve)
app.add()(answering.deny)
app.add()(answering.answer)
app.add()(answering.reply)
app.add()(controlling.steer)
app.add()(controlling.cancel)
app.add()(controlling.suspend)
app.add()(controlling.update)
app.add()(controlling.compact)
app.add()(changes.diff)
app.add()(changes.push)
app.add()(changes.rewind)
app.add()(copying.fork)
app.add()(copying.export)
app.add("import")(copying.import_session)
app.add()(controlling.delete)
