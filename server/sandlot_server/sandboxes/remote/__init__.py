"""The whole sandbox contract on a machine elsewhere, given only a way to run one command there.

    RemoteSandbox <-> Link <-> the vendor's SDK <-> stdio <-> Link <-> helper.py <-> HostSandbox

That command is the helper. It runs the `host` provider's own code, so both behave alike.
"""
