"""What Sandlot itself offers an agent over MCP: the tools of the caller, and delegation."""
