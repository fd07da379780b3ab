"""The provider's dynamic provisioner: a folder on its node for each claim.

It follows the protocol of an external provisioner and resizer, and enforces no size. Every lab
runs one, so it uses only the standard library, which starts quickly.
k3s's own provisioner takes minutes to build and cannot expand a volume, so only
`cluster.start_local_path()` runs that.

Arguments: the API server's URL, its CA, a client certificate and key, and the folder for volumes.
"""

import json
import shutil
import ssl
import sys
import threading
import time
import urllib.request
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

NAME = "lab/folders"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
CLAIMS, VOLUMES = "/api/v1/persistentvolumeclaims", "/api/v1/persistentvolumes"
CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
WATCH_SECONDS = 30  # Every new watch also prompts a round, in case one missed a change.
RETRY = 1.0


class Provisioner:
    def __init__(self, url, ca, cert, key, folder):
        self._url, self._folder = url, Path(folder)
        tls = ssl.create_default_context(cafile=ca)
        tls.load_cert_chain(cert, key)
        direct = urllib.request.ProxyHandler({})
        self._opener = urllib.request.build_opener(direct, urllib.request.HTTPSHandler(context=tls))
        self._changed = threading.Event()

    def run(self):
        for path in (CLAIMS, VOLUMES):
            threading.Thread(target=self._watch, args=[path], daemon=True).start()
        while self._changed.wait():
            self._changed.clear()
            self._attempt(self._round)

    def _attempt(self, step, *arguments):
        try:
            step(*arguments)
        except (OSError, HTTPException) as error:
            print(f"{step.__name__} will be retried: {error}", flush=True)
            threading.Timer(RETRY, self._changed.set).start()

    def _round(self):
        classes = {each["metadata"]["name"]: each for each in self._list(CLASSES)}
        volumes = {each["metadata"]["name"]: each for each in self._list(VOLUMES)}
        for claim in self._list(CLAIMS):
            storage_class = classes.get(claim["spec"].get("storageClassName"), {})
            if storage_class.get("provisioner") != NAME or "deletionTimestamp" in claim["metadata"]:
                continue
            if claim["status"]["phase"] == "Bound":
                self._attempt(self._expand, claim)
            elif not claim["spec"].get("volumeName") and _volume_name(claim) not in volumes:
                self._attempt(self._provision, claim, storage_class)
        for volume in volumes.values():
            ours = volume["metadata"].get("annotations", {}).get(PROVISIONED_BY) == NAME
            unwanted = volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
            if ours and unwanted and volume["status"]["phase"] == "Released":
                self._attempt(self._delete, volume["metadata"]["name"])

    def _provision(self, claim, storage_class):
        meta, spec, name = claim["metadata"], claim["spec"], _volume_name(claim)
        waits = storage_class["volumeBindingMode"] == "WaitForFirstConsumer"
        if spec["volumeMode"] == "Block" or (
            waits and SELECTED_NODE not in meta.get("annotations", {})
        ):
            return
        folder = self._folder / name
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        volume = {
            "metadata": {"name": name, "annotations": {PROVISIONED_BY: NAME}},
            "spec": {
                "accessModes": spec["accessModes"],
                "capacity": spec["resources"]["requests"],
                "claimRef": {key: meta[key] for key in ("namespace", "name", "uid")},
                "hostPath": {"path": str(folder), "type": "Directory"},
                "persistentVolumeReclaimPolicy": storage_class["reclaimPolicy"],
                "storageClassName": spec["storageClassName"],
            },
        }
        self._open("POST", VOLUMES, volume).close()

    def _expand(self, claim):
        meta, size = claim["metadata"], claim["spec"]["resources"]["requests"]
        if size != claim["status"]["capacity"] and claim["spec"]["volumeName"] == _volume_name(
            claim
        ):
            self._open(
                "PATCH", f"{VOLUMES}/{_volume_name(claim)}", {"spec": {"capacity": size}}
            ).close()
            path = f"/api/v1/namespaces/{meta['namespace']}/persistentvolumeclaims/{meta['name']}"
            self._open("PATCH", f"{path}/status", {"status": {"capacity": size}}).close()

    def _delete(self, name):
        shutil.rmtree(self._folder / name, ignore_errors=True)
        self._open("DELETE", f"{VOLUMES}/{name}").close()

    def _watch(self, path):
        while True:
            query = f"?watch=true&timeoutSeconds={WATCH_SECONDS}"
            with suppress(OSError, HTTPException), self._open("GET", path + query) as events:
                for _ in events:
                    self._changed.set()
            time.sleep(RETRY)

    def _list(self, path):
        with self._open("GET", path) as answer:
            return json.load(answer)["items"]

    def _open(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(
            self._url + path, data, {"Content-Type": kind}, method=method
        )
        return self._opener.open(request, timeout=2 * WATCH_SECONDS)


def _volume_name(claim):
    return f"pvc-{claim['metadata']['uid']}"


if __name__ == "__main__":
    Provisioner(*sys.argv[1:]).run()
