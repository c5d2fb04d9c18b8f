"""Make sense of what comes in on the control socket."""

from cpulaunch.core.supervision import State
from cpulaunch.errors import UsageError
from cpulaunch.supervisor.changes import Changes, Wish
from cpulaunch.supervisor.control import Client, Message
from cpulaunch.supervisor.status import Status


def handle(request: Message, client: Client, state: State, status: Status, changes: Changes) -> None:
    """Answer a question at once. A change is answered when it is over."""
    count = request.get("scale")
    if isinstance(count, int):
        changes.add(Wish("scale", client, workers=count))
    elif request.get("ask") == "reload":
        changes.add(Wish("reload", client))
    elif request.get("ask") == "serving":
        client.answer({"serving": state.all_serve})
    elif request.get("ask") == "status":
        client.answer(status.document(state))
    else:
        client.refuse(UsageError("the launch did not understand the request", "use the same version of cpulaunch"))
