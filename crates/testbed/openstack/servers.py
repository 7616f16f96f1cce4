"""The four WSGI applications, and a stand-in for Octavia's worker (the part that would boot amphorae)."""
import gc
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from keystoneauth1.identity.base import BaseIdentityPlugin
from oslo_utils import netutils

LOG = logging.getLogger("rig")
DIR = Path(os.environ["RIG_DIR"])
del sys.argv[1:]  # the servers would take gunicorn's arguments for their own
# With the stock margin of 120 s, short-lived tokens would make the servers log in before each call to one another.
BaseIdentityPlugin.MIN_TOKEN_LIFE_SECONDS = 3
# On import, Neutron would learn its own address by pointing a UDP socket at an outside one.
netutils.get_my_ipv4 = lambda: "127.0.0.1"
netutils.get_my_ipv6 = lambda: "::1"
# Collecting garbage less often trades some memory for CPU time.
gc.set_threshold(50_000)


def keystone() -> Callable:
    from keystone.wsgi.api import application
    return application


def neutron() -> Callable:
    from neutron.wsgi.api import application
    return application


def migrate_neutron() -> None:
    from neutron.db.migration.cli import main
    sys.argv += ["--config-file", str(DIR / "etc/neutron.conf"), "upgrade", "heads"]
    sys.exit(main())


def barbican() -> Callable:
    from paste.deploy import loadapp
    return loadapp(f"config:{sys.prefix}/etc/barbican/barbican-api-paste.ini")


def octavia() -> Callable:
    from octavia.common import rpc
    # The amphora provider validates and allocates the VIP as usual. Its message to the
    # worker is dropped: the PENDING_* rows the API commits already say what is to be done.
    rpc.get_client = lambda *_, **__: SimpleNamespace(cast=lambda *_, **__: None)
    # Octavia would list Neutron's extensions several times in each create, for half of its CPU time.
    from octavia.network.drivers.neutron.base import BaseNeutronDriver as Driver
    ask, known = Driver._check_extension_enabled, {}
    Driver._check_extension_enabled = lambda driver, alias: (
        known[alias] if alias in known else known.setdefault(alias, ask(driver, alias)))
    if os.environ["RIG_OVN"]:
        sys.path.append(os.environ["RIG_OVN"] + "/python")
        stand_in_for_driver_agent()
    from octavia.wsgi.api import application
    threading.Thread(target=worker, daemon=True).start()
    return application


def stand_in_for_driver_agent() -> None:
    """Answers in process what the ovn provider would ask of Octavia's driver agent over its sockets."""
    from octavia_lib.api.drivers.driver_lib import DriverLibrary

    def send(library: Any, socket: str, data: dict[str, Any]) -> Any:
        from octavia.api.drivers.driver_agent import driver_get, driver_updater
        if socket == library.get_socket:
            return driver_get.process_get(data)
        time.sleep(0.4)  # an instant report would overtake the API's own commit
        updater = driver_updater.DriverUpdater()
        try:
            return updater.update_loadbalancer_status(data)
        finally:
            updater.db_session.close()

    DriverLibrary._check_for_socket_ready = lambda *_: None
    DriverLibrary._send = send


def knob(project: str, name: str) -> str:
    path = DIR / "worker" / f"{project}.{name}"
    return path.read_text().strip() if path.exists() else ""


def worker() -> None:
    from octavia.db import api as db
    from sqlalchemy import text
    query = text("select id, project_id, name from load_balancer"
                 " where provisioning_status like 'PENDING%' and provider != 'ovn'")
    since: dict[str, float] = {}
    while True:
        time.sleep(0.05)
        try:
            with db.session().begin() as session:
                pending = session.execute(query).all()
            since = {id: since.get(id, time.monotonic()) for id, _, _ in pending}
            for id, project, name in pending:
                hold = knob(project, "hold")
                due = time.monotonic() - since[id] >= float(knob(project, "delay") or 0)
                if due and not (hold and re.search(hold, name or "")):
                    del since[id]
                    settle(id, knob(project, "fail"))
        except Exception:
            LOG.exception("worker stand-in")
            time.sleep(1)


def settle(id: str, fail: str) -> None:
    """Finishes everything pending on one load balancer, through Octavia's status interface for providers."""
    from octavia.api.drivers.driver_agent.driver_updater import DriverUpdater
    updater = DriverUpdater()
    with updater.db_session.begin():
        lb = updater.loadbalancer_repo.get(updater.db_session, id=id)
    report: dict[str, list[dict[str, str]]] = {}

    def visit(kind: str, item: Any, parent_gone: bool, healthy: str = "ONLINE") -> bool:
        gone = parent_gone or item.provisioning_status == "PENDING_DELETE"
        pending = item.provisioning_status.startswith("PENDING")
        operating = healthy if item.enabled else "OFFLINE"
        if gone:
            status = {"provisioning_status": "DELETED"}
        elif pending and fail and re.search(fail, item.name or ""):
            status = {"provisioning_status": "ERROR"}
        elif pending:
            status = {"provisioning_status": "ACTIVE", "operating_status": operating}
        elif item.provisioning_status == "ACTIVE" and item.operating_status != operating:
            status = {"operating_status": operating}
        else:
            return False
        report.setdefault(kind, []).append({"id": item.id, **status})
        return gone

    lb_gone = visit("loadbalancers", lb, False)
    for listener in lb.listeners:
        listener_gone = visit("listeners", listener, lb_gone)
        for policy in listener.l7policies:
            policy_gone = visit("l7policies", policy, listener_gone)
            for rule in policy.l7rules:
                rule.name = None
                visit("l7rules", rule, policy_gone)
    for pool in lb.pools:
        pool_gone = visit("pools", pool, lb_gone)
        monitored = pool.health_monitor and not visit("healthmonitors", pool.health_monitor, pool_gone)
        for member in pool.members:
            visit("members", member, pool_gone, "ONLINE" if monitored else "NO_MONITOR")
    result = updater.update_loadbalancer_status(report)
    updater.db_session.close()
    if result["status_code"] != 200:
        LOG.error("load balancer %s stays pending: %s", id, result)
