"""One job, in a process of its own, so that killing it really stops the work.

It reads its order as a line of JSON on stdin, and writes such a line for each update. The last has `outcome`
or `error`, or after a request to stop, `remarks` on what reached the Hub.
"""

import json
import os
import signal
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path

from hubconv import HubconvError, Progress, Result
from hubconv.hub.patience import default_seconds
from hubconv.job.failures import explaining_os_errors, remarks_on
from hubconv.job.process import prepare_process
from hubconv.job.request import Request
from hubconv.notices import follow_events, show_notices
from hubconv_space import planning
from hubconv_space.jobs import describing
from hubconv_space.jobs.job import Order
from hubconv_space.jobs.outcome import Outcome
from hubconv_space.jobs.packing import Packer
from hubconv_space.limits import RunItYourself
from hubconv_space.wording import error_as_json

OUTPUT_FOLDER = "output"
SECONDS_TO_CLEAN_UP = 10

_sending = threading.Lock()


def main() -> None:
    prepare_process()
    order = Order.model_validate_json(sys.stdin.readline())
    threading.Thread(target=_stop_with_server, daemon=True).start()
    # They name repos, which are no business of the server's log.
    show_notices(lambda _: None)
    follow_events(lambda event, sentence: _send(event=event, sentence=sentence))
    try:
        with explaining_os_errors():
            outcome = _carry_out(order, Path(OUTPUT_FOLDER).resolve())
        _send(outcome=outcome.model_dump(mode="json"))
    except RunItYourself as refusal:
        _send(error=[f"{refusal} {refusal.command}"])
    except HubconvError as error:
        _send(error=error_as_json(error))
    except KeyboardInterrupt as interruption:
        _send(remarks=remarks_on(interruption))


def _carry_out(order: Order, output: Path) -> Outcome:
    request = Request.from_long_options(order.options)
    access = planning.access_for(order.sign_in, default_seconds())
    plan = planning.plan(request, access, order.limits, output)
    order.limits.check(request, plan)
    if planning.statement_to_confirm(request, plan) not in (None, order.confirmed):
        raise HubconvError(
            f"This would put private or gated weights into a {request.visibility} repo.",
            "Confirm that beside Convert, or make the repo private.",
        )
    _send(urls=list(dict.fromkeys(each.url for each in plan.outputs if each.url)))
    result = planning.run(planning.pinned(request, plan), access, order.limits, output, _report)
    if request.publishes:
        return _published(result, order)
    packer = Packer(result, output, _report)
    if order.wants_one_zip:
        return Outcome(result=_without_paths(result), deliveries=[], archive=packer.everything(request))
    deliveries = [describing.packed(outputs, packer) for outputs in describing.by_place(result)]
    return Outcome(result=_without_paths(result), deliveries=deliveries)


def _published(result: Result, order: Order) -> Outcome:
    # The commits have landed, so a cancel comes too late, and the visitor must hear of them.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    impatient = planning.access_for(order.sign_in)
    deliveries = [describing.published(outputs, impatient) for outputs in describing.by_place(result)]
    return Outcome(result=result, deliveries=deliveries)


def _without_paths(result: Result) -> Result:
    return result.model_copy(update={"outputs": [describing.without_path(each) for each in result.outputs]})


def _report(state: Progress) -> None:
    _send(progress=asdict(state))


def _send(**message: object) -> None:
    line = json.dumps(message) + "\n"
    with _sending:
        sys.stdout.write(line)
        sys.stdout.flush()


def _stop_with_server() -> None:
    """Stops as after a cancel once the server is gone, so that no empty repo stays behind."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_CLEAN_UP)
    os._exit(1)


if __name__ == "__main__":
    main()
