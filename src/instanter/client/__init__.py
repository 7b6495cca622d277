"""The robot's side: a connection to a server, and a loop that runs any policy in real time. Imports no torch."""

from instanter.client.clocks import SimulatedClock
from instanter.client.connection import UnavailableError
from instanter.client.controller import Controller
from instanter.client.limits import Limits
from instanter.client.remote import RemotePolicy, connect
from instanter.client.reports import Counters, Tick

__all__ = ["Controller", "Counters", "Limits", "RemotePolicy", "SimulatedClock", "Tick", "UnavailableError", "connect"]
