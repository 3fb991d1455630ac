"""The way of every model call from an agent to its endpoint.

agent -> server.py -> upstream.py -> the endpoint
            |   reads replies.py and refusals.py
            +-> calls.py: what it tells the session
"""
