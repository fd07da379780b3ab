"""Talking to a cluster: real kubectl, the official client, and quick JSON calls for the rest."""

import json
import shlex
import subprocess
from contextlib import suppress
from functools import cached_property
from urllib.parse import urlencode

import urllib3
import yaml

from tests.lab.manifests import condition, resource
from tests.lab.waiting import wait_for

REQUEST_SECONDS = 30
PATCH_TYPES = {"merge": "merge-patch", "strategic": "strategic-merge-patch", "json": "json-patch"}


class CommandFailed(AssertionError):
    def __init__(self, done):
        command = shlex.join(map(str, done.args))
        super().__init__(f"`{command}` exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        self.returncode, self.stdout, self.stderr = done.returncode, done.stdout, done.stderr


class ApiError(AssertionError):
    def __init__(self, request, status, body):
        with suppress(ValueError, LookupError, TypeError):
            body = json.loads(body)["message"]
        super().__init__(f"{request} gave {status}: {body}")
        self.status = status


class Api:
    """One context of a kubeconfig. A kind is spelled as for kubectl: `pod`, `pods` or `Pod`.

    The JSON calls, such as `get` and `apply`, start no process and work through any `lab.cut`.
    """

    def __init__(self, lab, kubeconfig, context, host=None):
        self.lab, self.kubeconfig, self.context = lab, kubeconfig, context
        self._host = host
        self._kinds = {}

    def kubectl(self, *arguments, **keywords):
        """What kubectl printed. Raises CommandFailed. Keywords are those of `Lab.run`."""
        return self.try_kubectl(*arguments, check=True, **keywords).stdout

    def try_kubectl(self, *arguments, check=False, **keywords):
        """The finished process, whatever its exit status."""
        command = self._command(arguments)
        return self.lab.run(*command, check=check, **{"host": self._host} | keywords)

    def start_kubectl(self, *arguments, **keywords):
        """A running kubectl, by default with pipes of bytes. Use it in a `with`."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return self.lab.popen(*self._command(arguments), **pipes | {"host": self._host} | keywords)

    def client(self):
        """An ApiClient of the official Python client."""
        from kubernetes import config

        return config.new_client_from_config(str(self.kubeconfig), self.context, False)

    def get(self, kind, name, namespace="default"):
        return self.request("GET", self.path(kind, name, namespace))

    def find(self, kind, name, namespace="default"):
        """Like `get`, but None if there is no such object."""
        return self._unless_absent("GET", self.path(kind, name, namespace))

    def list(self, kind, namespace=None, *, labels="", fields=""):
        """The objects in one namespace, or in all."""
        query = urlencode({"labelSelector": labels, "fieldSelector": fields})
        return self.request("GET", f"{self.path(kind, None, namespace)}?{query}").get("items", [])

    def apply(self, *manifests, namespace="default", manager="lab"):
        """Apply dicts or YAML text on the server's side, and return the last object."""
        for given in manifests:
            for each in (
                filter(None, yaml.safe_load_all(given)) if isinstance(given, str) else [given]
            ):
                path = self._path_of(each, each["metadata"]["name"], namespace)
                query = f"?fieldManager={manager}&force=true"
                result = self.request("PATCH", path + query, each, "apply-patch+yaml")
        return result

    def create(self, manifest, namespace="default"):
        return self.request("POST", self._path_of(manifest, None, namespace), manifest)

    def patch(self, kind, name, patch, namespace="default", *, subresource="", type="merge"):
        path = f"{self.path(kind, name, namespace)}/{subresource}".rstrip("/")
        return self.request("PATCH", path, patch, f"{PATCH_TYPES[type]}+json")

    def delete(self, kind, name, namespace="default", *, grace=None):
        """Ask for deletion and do not wait. An absent object is no error."""
        options = {"propagationPolicy": "Background", "gracePeriodSeconds": grace}
        return self._unless_absent("DELETE", self.path(kind, name, namespace), options)

    def create_namespace(self, name):
        """Make a namespace and wait until pods can be made in it."""
        self.apply(resource("v1", "Namespace", name))
        wait_for(lambda: self.get("serviceaccount", "default", name), interval=0.02)
        return name

    def token(self, account, namespace="default"):
        """A token of that ServiceAccount."""
        path = self.path("serviceaccount", account, namespace) + "/token"
        return self.request("POST", path, {"spec": {"expirationSeconds": 86400}})["status"]["token"]

    def wait_ready(self, kind, name, namespace="default", **keywords):
        """The pod or Node, once it is Ready."""
        __tracebackhide__ = True

        def ready(thing):
            return condition(thing).get("status") == "True"

        return self._wait(kind, name, namespace, ready, "Ready", keywords)

    def wait_phase(self, name, phase, namespace="default", **keywords):
        """The pod, once it is in that phase."""
        __tracebackhide__ = True
        return self._wait(
            "pod", name, namespace, lambda pod: pod["status"]["phase"] == phase, phase, keywords
        )

    def wait_gone(self, kind, name, namespace="default", **keywords):
        __tracebackhide__ = True
        wait_for(lambda: not self.find(kind, name, namespace), f"{kind} {name} to go", **keywords)

    def events(self, name, namespace="default"):
        """What `kubectl describe` would list for the object, as "Reason: message" lines."""
        found = self.list("event", namespace, fields=f"involvedObject.name={name}")
        return [f"{event.get('reason')}: {event.get('message')}" for event in found]

    def request(self, method, path, body=None, content_type="json"):
        """The decoded answer. Raises ApiError, or ConnectionError if there was none.

        A `body` of bytes is sent as it is, and the answer is then left as text.
        """
        settings, pool = self._connection
        headers = {each["key"]: each["value"] for each in settings.auth_settings().values()}
        headers["Content-Type"] = f"application/{content_type}"
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        try:
            with self.lab.inside(self._host):
                answer = pool.request(method, settings.host + path, body=data, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(f"{method} {path}: {error}") from None
        text = answer.data.decode(errors="replace")
        if answer.status >= 400:
            raise ApiError(f"{method} {path}", answer.status, text)
        is_json = "json" in answer.headers.get("Content-Type", "") and not isinstance(body, bytes)
        return json.loads(text) if is_json else text

    def path(self, kind, name=None, namespace=None, api_version=None):
        prefix, plural, namespaced = self._resolve(kind.lower(), api_version)
        scope = f"namespaces/{namespace}" if namespaced and namespace else None
        return "/".join(filter(None, (prefix, scope, plural, name)))

    def _path_of(self, manifest, name, namespace):
        namespace = manifest["metadata"].get("namespace", namespace)
        return self.path(manifest["kind"], name, namespace, manifest["apiVersion"])

    def _resolve(self, kind, api_version):
        if (kind, api_version) not in self._kinds:
            for version in [api_version] if api_version else self._api_versions():
                prefix = "/api/v1" if version == "v1" else f"/apis/{version}"
                for each in self.request("GET", prefix)["resources"]:
                    if "/" not in each["name"]:
                        entry = (prefix, each["name"], each["namespaced"])
                        for name in (
                            each["name"],
                            each["kind"].lower(),
                            *each.get("shortNames", ()),
                        ):
                            self._kinds.setdefault((name, api_version), entry)
                if (kind, api_version) in self._kinds:
                    break
            else:
                raise ValueError(f"{self.context} has no kind {kind!r}")
        return self._kinds[kind, api_version]

    def _api_versions(self):
        yield "v1"
        for group in self.request("GET", "/apis")["groups"]:
            yield group["preferredVersion"]["groupVersion"]

    def _unless_absent(self, *request):
        try:
            return self.request(*request)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _wait(self, kind, name, namespace, test, state, keywords):
        __tracebackhide__ = True

        def check():
            thing = self.get(kind, name, namespace)
            assert test(thing), json.dumps(thing.get("status"))
            return thing

        try:
            return wait_for(check, f"{kind} {name} to be {state} on {self.context}", **keywords)
        except AssertionError as error:
            error.add_note("\n".join(["events:", *self.events(name, namespace)]))
            raise

    def _command(self, arguments):
        return [
            "kubectl",
            f"--kubeconfig={self.kubeconfig}",
            f"--context={self.context}",
            *arguments,
        ]

    def _direct_access(self):
        """The kubeconfig and context for JSON calls."""
        return self.kubeconfig, self.context

    @cached_property
    def _connection(self):
        from kubernetes import client, config

        kubeconfig, context = self._direct_access()
        settings = client.Configuration()
        config.load_kube_config(str(kubeconfig), context, settings, persist_config=False)
        return settings, urllib3.PoolManager(
            maxsize=16,
            timeout=REQUEST_SECONDS,
            retries=urllib3.Retry(1, respect_retry_after_header=False),
            cert_reqs="CERT_REQUIRED" if settings.verify_ssl else "CERT_NONE",
            ca_certs=settings.ssl_ca_cert,
            cert_file=settings.cert_file,
            key_file=settings.key_file,
            server_hostname=settings.tls_server_name,
        )
