"""The MCP servers that an agent is given: one with the session's own tools, and a stand-in for each other."""
