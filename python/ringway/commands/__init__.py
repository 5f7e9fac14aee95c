"""The verbs of `ringway`. The verb `a-b` is the function `a_b` of the module `a_b`.

A module whose name starts with an underscore holds shared code, and is no verb.
"""
