"""Host tools: the caller's own functions, offered to an agent through MCP.

`function.py` describes a function to a model, and calls it. `schema.py` fits that description to
the models' APIs. `server.py` is one process's private server, and owns its port and its token.
`mcp_app.py` speaks the protocol, and is imported only once a session with tools starts.
"""
