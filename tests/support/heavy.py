"""Inputs that are large, deep or repeated. The tests check what becomes of each, and the benchmark times it.

Each takes a server, a folder and a scale. It prepares, and returns the input's size in bytes and a function
that sends it and returns the outcome in a few words.
"""

import io
import json
import random
import tarfile
import zipfile

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL

CASES = {}
MB = 1_000_000


def case(expected):
    def add(prepare):
        CASES[prepare.__name__] = prepare, expected
        return prepare

    return add


def outcome_of(send):
    try:
        return send()
    except grpc.RpcError as error:
        if status := rpc_status.from_call(error):
            status.details[0].Unpack(info := error_details_pb2.ErrorInfo())
            return info.reason
        return error.code().name


def answering(server, folder, text, **turn):
    """The agent's answer is the text."""
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    line = json.dumps(
        {"jsonrpc": "2.0", "method": "session/update", "params": {"sessionId": "$SESSION", "update": update}}
    )
    (session := server.session(cwd=folder)).ask("SAY ready")
    return session, lambda: session.run(f"RAW {line}", max_output_retries=0, **turn).outcome


@case("COMPLETED")
def replace_all(server, folder, scale):
    rows = (f"{n},{'old' if n % 2 else 'same'},x\n" for n in range(10_000 * scale))
    size = (file := folder / "table.csv").write_text("".join(rows))
    (session := server.session("claude", cwd=folder, permission_policy=ALLOW_ALL)).ask("SAY ready")
    edit = {"file_path": str(file), "old_string": "old", "new_string": "new", "replace_all": True}
    prompt = f"TOOL Read {json.dumps({'file_path': str(file), 'limit': 5})}\nTOOL Edit {json.dumps(edit)}"
    return size, lambda: (session.run(prompt).outcome, "not edited")["old" in file.read_text()]


@case("FAILED INVALID_OUTPUT")
def backtracking_pattern(server, folder, scale):
    schema, answer = json.dumps({"pattern": r"^(\w+\s?)*$"}), json.dumps("a" * 40 * scale + "!")
    return len(answer), answering(server, folder, answer, output_schema_json=schema)[1]


def doubling(levels):
    defs = {f"l{n}": {"allOf": [{"$ref": f"#/$defs/l{n + 1}"}] * 2} for n in range(levels)}
    return json.dumps({"$defs": defs | {f"l{levels}": {"type": "object"}}, "$ref": "#/$defs/l0"})


@case("COMPLETED")
def doubling_schema(server, folder, scale):
    return len(schema := doubling(18 * scale)), answering(server, folder, "{}", output_schema_json=schema)[1]


@case("updated")
def label_beside_tools(server, folder, scale):
    schema = json.dumps(
        {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(60 * scale)}}
    )
    tools = [{"name": f"t{n}", "input_schema_json": schema} for n in range(128 // scale)]
    session = server.session("claude", cwd=folder, tools=tools)
    session.ask("SAY ready")
    return len(schema) * len(tools), lambda: session.update(labels={"a": "b"}) and "updated"


def _with_secrets(server, folder, count):
    lines = random.Random(1).randbytes(count * 48_000).hex("\n", 32)
    secrets = {f"KEY{n}": lines[n * 97_500 : (n + 1) * 97_500] for n in range(count)}
    return len(
        lines
    ), lambda: server.session(cwd=folder, secrets=secrets).run("ENV KEY0\nFLOOD 1000").text[:8]


@case("SESSION_TOO_LARGE")
def many_secrets(server, folder, scale):
    return _with_secrets(server, folder, 27 * scale)


@case("[masked]")
def secrets_at_the_limit(server, folder, _):
    return _with_secrets(server, folder, 2)


@case("COMPLETED")
def large_attachment(server, folder, _):
    (session := server.session(cwd=folder)).ask("SAY ready")
    return (
        30 * MB,
        lambda: session.run("SAY seen", attachments=[{"name": "a", "data": bytes(30 * MB)}]).outcome,
    )


@case("REQUEST_TOO_LARGE")
def repeated_attachment(server, folder, scale):
    session = server.session(cwd=folder)
    [first] = session.run("SAY seen", attachments=[{"name": "a", "data": bytes(30 * MB)}]).turn.attachments
    return 30 * MB, lambda: session.run(
        "SAY no", attachments=[{"content_id": first.content_id}] * 100 * scale
    )


@case("BAD_ARCHIVE")
def deep_tar(server, folder, scale):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a/" * 20_000 * scale + "file"))
    sandbox_id = server.session(cwd=folder).get().sandbox_id
    request = pb.UploadArchiveRequest(sandbox_id=sandbox_id, archive={"data": data.getvalue()})
    return data.tell(), lambda: server.stub.UploadArchive(iter([request]))


@case("BAD_ARCHIVE")
def event_that_claims_too_much(server, folder, scale):
    (session := server.session(cwd=folder)).ask("SAY ready")
    real = zipfile.ZipFile(io.BytesIO(b"".join(piece.data for piece in session.call("ExportSession"))))
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("manifest.json", real.read("manifest.json"))
        archive.writestr("events", b"\x80\x80\x80\xac\x02" + bytes(10 * MB * scale))  # 600 MiB
    request = pb.ImportSessionRequest(id="imported", archive={"data": data.getvalue()})
    return data.tell(), lambda: server.stub.ImportSession(iter([request]))


@case("FAILED INVALID_OUTPUT")
def open_fence(server, folder, scale):
    return len(text := "```" + "\n" * 20_000 * scale), answering(
        server, folder, text, output_schema_json="{}"
    )[1]


@case("exported")
def open_fences_in_markdown(server, folder, scale):
    session, answer = answering(server, folder, text := "```a\n" * 10_000 * scale)
    answer()
    return len(text), lambda: list(session.call("ExportSession", format="MARKDOWN")) and "exported"


@case("2000 of 10000")
def many_changed_files(server, folder, scale):
    (session := server.session(cwd=folder)).ask("SAY ready")
    count = min(10_000 * scale, 49_000)  # within checkpoints.max_files

    def send():
        turn = session.run(f"RUN for n in $(seq {count}); do echo $n > file$n; done").turn
        return f"{len(turn.file_changes)} of {session.content(turn.truncated[0].content_id).count(b'ADDED')}"

    return 300 * count, send


@case("BAD_SETTING")
def many_mcp_servers(server, folder, scale):
    servers = [{"name": f"s{n}"} for n in range(20_000 * scale)]
    return 12 * len(servers), lambda: server.session(cwd=folder, mcp_servers=servers)


@case("REQUEST_TOO_LARGE")
def many_empty_fields(server, folder, scale):
    turn = pb.Turn.FromString(pb.Turn(attachments=[{}]).SerializeToString() * 100_000 * scale)
    session = server.session(cwd=folder)
    return turn.ByteSize(), lambda: session.call("CreateTurn", turn=turn)


@case("listed in order")
def large_folder(server, folder, scale):
    sandbox_id = server.stub.CreateSandbox(pb.CreateSandboxRequest(sandbox={"workspace": str(folder)})).id
    names = sorted(f"file{n}" for n in range(4500 * scale))
    for name in names:
        (folder / name).touch()

    def send():
        request, found = pb.ListFilesRequest(sandbox_id=sandbox_id), []
        while not found or request.page_token:
            page = server.stub.ListFiles(request)
            found += [file.path for file in page.files]
            request.page_token = page.next_page_token
        return "listed in order" if found == names else "wrong"

    return 10 * len(names), send


def _prompting(server, folder, size):
    (session := server.session(cwd=folder)).ask("SAY ready")
    return size, lambda: session.run("word " * (size // 5) + "\nSAY read").outcome


@case("PROMPT_TOO_LARGE")
def prompt_past_the_limit(server, folder, _):
    return _prompting(server, folder, 5 * MB)


@case("REQUEST_TOO_LARGE")
def huge_prompt(server, folder, _):
    return _prompting(server, folder, 30 * MB)


@case("COMPLETED")
def prompt_at_the_limit(server, folder, _):
    return _prompting(server, folder, 4 * MB)
