"""Turns a VALUE, such as `req->peer->port`, into the loads that a hit performs.

`syntax` parses it. `scopes` finds its variable, and `expressions` says where that is stored at one instruction.
`objects` follows the members and the pointers, and `leaves` makes fields of what that arrives at. `reports` does all of
this for the points of a function.
"""
