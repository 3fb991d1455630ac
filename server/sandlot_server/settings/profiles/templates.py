"""Prompt templates. Only the operator's text is a template: what callers send is inserted as it is."""

from collections.abc import Mapping

from sandlot_server.errors import InvalidArgument, suggest

_GIVEN = {"prompt", "labels"}


class Template:
    def __init__(self, source: str) -> None:
        """Raises ValueError for a mistake in the source."""
        from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        jinja.globals.clear()  # or a variable named `range` could be missing unnoticed
        try:
            self._template = jinja.from_string(source)
            tree = jinja.parse(source)
        except TemplateSyntaxError as error:
            raise ValueError(f"line {error.lineno} of the template: {error.message}") from None
        if any(tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport))):
            raise ValueError("a template cannot load other files. Put their text in it.")
        self._names = meta.find_undeclared_variables(tree)
        if "prompt" not in self._names:
            raise ValueError("it would drop the caller's prompt. Put {{ prompt }} in it.")

    @property
    def variables(self) -> set[str]:
        return self._names - _GIVEN

    def render(self, prompt: str, labels: Mapping[str, str], variables: Mapping[str, str]) -> str:
        from jinja2 import UndefinedError

        known = self.variables
        for name in sorted(variables.keys() - known):
            remedy = suggest(name, known) if known else "It takes none."
            raise InvalidArgument(
                "BAD_VARIABLES", f"The profile's prompt_template has no variable {name[:100]!r}. {remedy}"
            )
        try:
            return self._template.render({**variables, "prompt": prompt, "labels": dict(labels)})
        except UndefinedError as error:
            raise InvalidArgument(
                "MISSING_VARIABLE",
                f"The profile's prompt_template lacks a value: {error.message}. "
                "Add it to the turn's `variables`, or to the session's `labels` if it is a label.",
            ) from None
        except Exception as error:  # a template can raise whatever its expressions can
            raise InvalidArgument(
                "BAD_TEMPLATE", f"The profile's prompt_template failed: {error}. Mend it in the config file."
            ) from None
