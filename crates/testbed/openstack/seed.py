"""Fills a fresh rig through its public APIs, then writes cloud.conf, clouds.yaml and env."""
import os
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Any

import requests
import yaml

DIR = Path(os.environ["RIG_DIR"])
KEYSTONE, NEUTRON, OCTAVIA, BARBICAN = (f"http://127.0.0.1:{int(os.environ['RIG_PORT']) + i}" for i in range(4))
AUTH = KEYSTONE + "/v3"


def call(token: str | None, method: str, url: str, body: Any = None) -> requests.Response:
    reply = requests.request(method, url, json=body, headers={"X-Auth-Token": token}, timeout=120)
    if not reply.ok:
        sys.exit(f"seed: {method} {url}: {reply.status_code} {reply.text}")
    return reply


def login(name: str) -> str:  # user, password and project share one name
    scope = {"name": name, "domain": {"id": "default"}}
    identity = {"methods": ["password"], "password": {"user": {**scope, "password": name}}}
    body = {"auth": {"identity": identity, "scope": {"project": scope}}}
    return call(None, "POST", AUTH + "/auth/tokens", body).headers["X-Subject-Token"]


def create(token: str, base: str, kind: str, **fields: Any) -> str:
    return call(token, "POST", f"{base}/{kind}s", {kind: fields}).json()[kind]["id"]


admin = login("admin")
for kind, url in {"identity": AUTH, "network": NEUTRON, "load-balancer": OCTAVIA, "key-manager": BARBICAN}.items():
    service = create(admin, AUTH, "service", type=kind, name=kind)
    for interface in "public", "internal":
        create(admin, AUTH, "endpoint", service_id=service, interface=interface, url=url, region_id="RegionOne")
roles = {role["name"]: role["id"] for role in call(admin, "GET", AUTH + "/roles").json()["roles"]}


def account(name: str, *granted: str) -> tuple[str, str]:
    project = create(admin, AUTH, "project", name=name, domain_id="default")
    user = create(admin, AUTH, "user", name=name, password=name, domain_id="default")
    for role in granted:
        call(admin, "PUT", f"{AUTH}/projects/{project}/users/{user}/roles/{roles[role]}")
    return project, user


account("service", "admin", "service")
project, user = account("k8s", "member")
admin, tenant, secret = login("admin"), login("k8s"), uuid.uuid4().hex
credential = create(tenant, f"{AUTH}/users/{user}", "application_credential", name="k8s", secret=secret)
env = {"OS_CLIENT_CONFIG_FILE": DIR / "clouds.yaml", "OS_CLOUD": "k8s", "RIG_DIR": DIR, "RIG_AUTH_URL": AUTH,
           "RIG_NEUTRON_URL": NEUTRON, "RIG_OCTAVIA_URL": OCTAVIA, "RIG_BARBICAN_URL": BARBICAN, "RIG_PROJECT_ID": project,
           "RIG_USER_ID": user, "RIG_APP_CREDENTIAL_ID": credential, "RIG_APP_CREDENTIAL_SECRET": secret}

NET = NEUTRON + "/v2.0"
public = env["RIG_PUBLIC_NETWORK_ID"] = create(admin, NET, "network", name="public", **{"router:external": True})
for tag, cidr in ("a", "198.51.100.0/24"), ("b", "203.0.113.0/24"):
    subnet = env[f"RIG_PUBLIC_SUBNET_{tag.upper()}_ID"] = create(
        admin, NET, "subnet", name=f"public-{tag}", network_id=public, cidr=cidr, ip_version=4, enable_dhcp=False)
    call(admin, "PUT", f"{NET}/subnets/{subnet}/tags", {"tags": ["public", f"pool-{tag}"]})

network = env["RIG_NETWORK_ID"] = create(tenant, NET, "network", name="k8s")
router = env["RIG_ROUTER_ID"] = create(tenant, NET, "router", name="k8s", external_gateway_info={"network_id": public})
for name, version, cidr in ("v4", 4, "10.6.0.0/16"), ("v6", 6, "fd00:6::/64"), ("other", 4, "10.7.0.0/16"):
    subnet = env[f"RIG_SUBNET_{name.upper()}_ID"] = create(
        tenant, NET, "subnet", name=f"k8s-{name}", network_id=network, cidr=cidr, ip_version=version)
    call(tenant, "PUT", f"{NET}/routers/{router}/add_router_interface", {"subnet_id": subnet})
# Each test has a project of its own on this network: a network and a router for each would cost seconds.
call(admin, "PUT", f"{NET}/networks/{network}", {"network": {"shared": True}})
for n in 1, 2, 3:
    node = {"SERVER_ID": str(uuid.uuid4()), "IPV4": f"10.6.0.1{n}", "IPV6": f"fd00:6::1{n}"}
    node["PORT_ID"] = create(tenant, NET, "port", name=f"node-{n}", network_id=network, device_id=node["SERVER_ID"],
                             device_owner="compute:nova", fixed_ips=[{"ip_address": node[f"IPV{v}"]} for v in (4, 6)])
    env.update({f"RIG_NODE{n}_{key}": value for key, value in node.items()})

if os.environ["RIG_OVN"]:
    # What Neutron's ovn driver would have written for the network and the nodes.
    nbctl = env["RIG_OVN_NBCTL"] = os.environ["RIG_OVN"] + "/usr/bin/ovn-nbctl"
    database = env["RIG_OVN_DB"] = f"unix:{DIR}/db/nb.sock"
    switch = f"neutron-{network}"
    commands = ["ls-add", switch]
    for n in 1, 2, 3:
        port = str(env[f"RIG_NODE{n}_PORT_ID"])
        commands += ["--", "lsp-add", switch, port, "--", "lsp-set-addresses", port, f"fa:16:3e:00:00:0{n} 10.6.0.1{n}",
                     "--", "set", "Logical_Switch_Port", port, f'external_ids:"neutron:network_name"={switch}',
                     f'external_ids:"neutron:project_id"={project}']
    subprocess.run([nbctl, f"--db={database}", *commands], check=True)

(DIR / "cloud.conf").write_text(f"""\
[Global]
auth-url = {AUTH}
application-credential-id = {credential}
application-credential-secret = {secret}
region = RegionOne

[LoadBalancer]
subnet-id = {env["RIG_SUBNET_V4_ID"]}
floating-network-id = {public}
""")


def by_password(name: str) -> dict[str, Any]:
    return {"region_name": "RegionOne", "auth": {
        "auth_url": AUTH, "username": name, "password": name, "project_name": name,
        "user_domain_id": "default", "project_domain_id": "default"}}


(DIR / "clouds.yaml").write_text(yaml.safe_dump({"clouds": {
    "k8s": {"region_name": "RegionOne", "auth_type": "v3applicationcredential", "auth": {
        "auth_url": AUTH, "application_credential_id": credential, "application_credential_secret": secret}},
    "k8s-password": by_password("k8s"),
    "admin": by_password("admin")}}))
(DIR / "env").write_text("".join(f"export {key}={value}\n" for key, value in env.items()))
