"""A model server on loopback that follows directives, so that real agents run with no key.

request -> formats/ -> Conversation -> engine (prompts, directives, faults) -> Reply -> formats/ -> response
"""

# What a call reports unless USAGE says otherwise. The cached tokens are part of the input.
INPUT_TOKENS = 100
CACHED_INPUT_TOKENS = 40
OUTPUT_TOKENS = 20
