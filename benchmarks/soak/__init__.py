"""Every feature at once on real processes, under disturbances.

Each reply must equal a plain engine's, and no request may fail or hang. At rest no page may be held and nothing left
over, and memory, open files and threads must stay flat. Every kind of request and every mechanism must be counted.
"""
