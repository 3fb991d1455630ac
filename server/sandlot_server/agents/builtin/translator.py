"""The loop speaks in the API's own messages, so this does little more than pass them on."""

import msgspec
from google.protobuf.json_format import ParseDict

from sandlot import v1 as pb
from sandlot_server.agents import question_tool
from sandlot_server.agents.builtin.protocol import SKILLS, McpServer, Start
from sandlot_server.agents.contract import Answers, Json, Output, Prompt, Setup, Translator
from sandlot_server.config.schema import LoopConfig
from sandlot_server.models.defaults import DEFAULT_MODELS, effort_for

_INSTRUCTIONS = """\
You are a coding agent. Do what the user asks with your tools, and then say briefly what you did.
Look at the code before you change it, and check your work by running it. Make calls that do not depend on
each other at the same time. If a call is denied, do not try to get around that.

Working directory: {cwd}"""


class BuiltinTranslator(Translator):
    def __init__(self, setup: Setup, output: Output) -> None:
        assert setup.endpoint
        self._setup = setup
        self._endpoint = setup.endpoint
        self._model = setup.session.model or setup.endpoint.model or DEFAULT_MODELS[setup.endpoint.api]
        self._out = output
        self._steering: list[str] = []  # sent since the latest prompt
        self._questions: dict[str, list[pb.Question.Part]] = {}

    def start(self) -> None:
        setup, session = self._setup, self._setup.session
        servers = [McpServer(each.name, each.url, dict(each.headers)) for each in session.mcp_servers]
        start = Start(
            api=self._endpoint.api,
            base_url=self._endpoint.base_url,
            api_key=self._endpoint.api_key,
            model=self._model,
            effort=effort_for(self._endpoint.api, self._model, session.effort),
            instructions=_instructions(setup),
            cwd=session.cwd,
            home=setup.home,
            resume=bool(setup.resume_token),
            mcp_servers=servers,
            config=setup.config.loop or LoopConfig(),
        )
        self._out.send(msgspec.to_builtins(start))

    def receive(self, message: Json) -> None:
        out = self._out
        match message["type"]:
            case "ready":
                out.remember("history")
                out.ready()
            case "forget":
                out.forget(message["reason"])
            case "delta":
                out.append(message["key"], message["text"])
            case "item":
                item = ParseDict(message["item"], pb.Item())
                (out.complete_item if message["done"] else out.put_item)(message["key"], item)
            case "permit":
                out.ask_permission(message["id"], message["key"], ParseDict(message["call"], pb.ToolCall()))
            case "ask":
                parts = self._questions[message["id"]] = question_tool.parts_of(message["arguments"])
                out.ask_question(message["id"], "", parts)
            case "usage":
                out.add_usage(ParseDict(message["usage"], pb.Usage()), message["model"] or self._model)
            case "notice":
                out.notice(message["kind"], message["message"])
            case "finish":
                self._finish(message)
            case kind:
                out.unmapped(f"unknown message type {kind}")

    def prompt(self, prompt: Prompt) -> None:
        self._steering = []
        images = [{"media_type": image.media_type, "data": image.data} for image in prompt.images]
        self._out.send({"type": "prompt", "text": prompt.text, "images": images})

    def steer(self, prompt: Prompt) -> None:
        self._steering.append(prompt.text)
        self._out.send({"type": "steer", "text": prompt.text})

    def interrupt(self) -> None:
        self._steering = []
        self._questions.clear()
        self._out.send({"type": "interrupt"})

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        self._out.send({"type": "reply", "id": key, **({"result": None} if allowed else {"error": message})})

    def answer(self, key: str, answers: Answers) -> None:
        result = question_tool.reply(self._questions.pop(key), answers)
        self._out.send({"type": "reply", "id": key, "result": result})

    def _finish(self, message: Json) -> None:
        unheard = self._steering[message["steering_heard"] :]
        if unheard and message["stop_reason"] == pb.Turn.COMPLETED:
            self.prompt(Prompt("\n\n".join(unheard)))
        else:
            error = ParseDict(message["error"], pb.TurnError()) if message["error"] else None
            self._out.finish(message["stop_reason"], error)


def _instructions(setup: Setup) -> str:
    session = setup.session
    skills = "".join(
        f"\n- {setup.home}/{SKILLS}/{skill.name}/SKILL.md: {skill.description}" for skill in session.skills
    )
    parts = [
        _INSTRUCTIONS.format(cwd=session.cwd),
        skills and f"Skills. When one fits the task, read its file first:{skills}",
        session.system_prompt,
    ]
    return "\n\n".join(filter(None, parts))
