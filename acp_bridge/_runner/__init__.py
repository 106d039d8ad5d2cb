"""One agent process, which knows no store and no queue.

`process.py` owns the child from launch to exit, and `pool.py` the limit on how many there are.
`resources.py` has what a process is given, and `host.py` adds the spares (`spares.py`) to that.
`opening.py` gives a process a conversation, which makes an `AgentSession` (`session.py`): that owns
the provider's settings and running cost. `prompt.py` sends one prompt and keeps its deadlines,
`output.py` gathers what comes back, and `outcome.py` sums it up. `router.py` decides whether output
belongs to a prompt, and `requests.py` answers what the agent asks. `budget.py` says whether a
budget can be kept, and `witness.py` what the gateway's record means for a turn.
"""
