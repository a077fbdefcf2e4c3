"""Stands in for a rank whose imports are done: it has a waiting process forked, and ends with it.

Usage: preloaded.py SOCKET ARGUMENT...
"""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
    server.connect(sys.argv[1])
    socket.send_fds(server, [json.dumps([sys.argv[2:], dict(os.environ)]).encode()], [1, 2])
    sys.exit(int(server.recv(8) or 137))
