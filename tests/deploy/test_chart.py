"""The chart, as a real kube-apiserver judges it."""

import json
import os
import tomllib

import pytest
import yaml
from deploying import CHART, KEYS, Failed, of_kind, pod_of, render, run
from servers import ROOT

EVERYTHING = {
    "images": {"registry": "registry.example.com/ml/", "tag": "1.10", "pullSecrets": ["pull"]},
    "models": [
        {
            "name": "007",
            "model": "a/b",
            "servedName": "Qwen2.5-7B",
            "autoscaling": {"enabled": True},
            "alongside": [{"name": 'the "other"', "model": "c/d", "context": 8192}],
        },
        {
            "name": "a" * 32,
            "model": "/cache/my: model #2",
            "device": "cpu",
            "replicas": 0,
            "port": 9000,
        },
    ],
    "worker": {
        "args": ["--quantize=int4"],
        "env": [{"name": "PLIMSOLL_LOG", "value": "debug"}],
        "startupSeconds": 1_000_000,
        "nodeSelector": {"card": "true"},
        "podAnnotations": {"team": "1"},
    },
    "scheduler": {
        "tlsSecret": "tls",
        "service": {"type": "LoadBalancer", "annotations": {"a": "b"}},
    },
    "cache": {"size": "100Gi", "storageClassName": "shared"},
    "secrets": {
        "apiKeys": {"value": KEYS},
        "metricsKey": {"value": "sk-metrics"},
        "hubToken": {"existingSecret": "hub", "key": "token"},
        "workerSecret": {"value": "between us"},
    },
    "networkPolicy": {"clients": [{"namespaceSelector": {"matchLabels": {"team": "search"}}}]},
    "serviceMonitor": {
        "enabled": True,
        "labels": {"release": "stack"},
        "tlsConfig": {"serverName": "llm"},
    },
    "prometheusRule": {"enabled": True},
    "dashboard": {"enabled": True},
}

OWN_CLAIMS = {
    "cache": {"sizePerWorker": "50Gi"},
    "scheduler": {"service": {"ipFamilyPolicy": "PreferDualStack"}},
}


@pytest.fixture(scope="module")
def kubectl(kubeconfig):
    def kubectl(*arguments, objects=()):
        flags = [
            f"--kubeconfig={kubeconfig}",
            f"--cache-dir={kubeconfig.parent}",
            "--warnings-as-errors",
        ]
        return run("kubectl", *flags, *arguments, input=yaml.safe_dump_all(objects))

    # These stand in for the Prometheus Operator's definitions, and take any spec.
    spec = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    schema = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
    for kind in ["ServiceMonitor", "PrometheusRule"]:
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        kubectl("create", "--filename=-", objects=[definition])
    kubectl("wait", "--for=condition=Established", "customresourcedefinitions", "--all")
    return kubectl


@pytest.mark.parametrize(
    ("namespace", "release", "values", "flags"),
    [
        ("default-values", "plimsoll", {}, []),
        ("no-gpu", "llm", {}, [f"--values={CHART}/values-cpu.yaml"]),
        ("own-claims", "plimsoll", OWN_CLAIMS, []),
        ("everything", "1.long-" + "x" * 46, EVERYTHING, []),
    ],
)
def test_it_is_accepted_under_strict_validation_and_restricted_pod_security(
    kubectl, kubeconfig, namespace, release, values, flags
):
    flags = [*flags, f"--namespace={namespace}"]
    kubectl("create", "namespace", namespace)
    kubectl(
        "label",
        "namespace",
        namespace,
        *(f"pod-security.kubernetes.io/{m}=restricted" for m in ["enforce", "warn"]),
    )
    kubectl("create", "serviceaccount", "default", f"--namespace={namespace}")

    objects = render(values, *flags, release=release)
    # No controller runs here, so the pods are asked for directly.
    pods = [
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": deployment["metadata"],
            "spec": pod_of(deployment),
        }
        for deployment in of_kind("Deployment", objects).values()
    ]
    rehearse = ["create", "--dry-run=server", "--validate=strict", "--filename=-"]
    assert kubectl(*rehearse, objects=objects + pods).count("created") == len(objects + pods)
    for change, complaint in [
        ({"hostNetwork": True}, "PodSecurity"),
        ({"hostNetwrok": True}, "unknown field"),
    ]:
        with pytest.raises(Failed, match=complaint):
            kubectl(*rehearse, objects=[{**pods[0], "spec": {**pods[0]["spec"], **change}}])

    helm = [
        "helm",
        "upgrade",
        "--install",
        release,
        CHART,
        *flags,
        "--values=-",
        f"--kubeconfig={kubeconfig}",
    ]
    for revision in [1, 2]:
        printed = run(
            *helm,
            input=json.dumps(values),
            env={**os.environ, "KUBECACHEDIR": str(kubeconfig.parent)},
        )
        assert f"REVISION: {revision}" in printed and "port-forward" in printed


def test_each_model_has_its_own_settings_and_only_a_card_asks_for_a_gpu():
    objects = render(EVERYTHING)
    card, cpu = (
        of_kind("Deployment", objects)[f"plimsoll-worker-{model['name']}"]
        for model in EVERYTHING["models"]
    )
    [on_card], [on_cpu] = pod_of(card)["containers"], pod_of(cpu)["containers"]
    assert on_card["image"] == "registry.example.com/ml/plimsoll-worker-cuda:1.10"
    assert (
        on_card["resources"]["limits"] == {"nvidia.com/gpu": 1} and "replicas" not in card["spec"]
    )
    assert on_cpu["image"].endswith("worker-cpu:1.10") and "limits" not in on_cpu["resources"]
    assert cpu["spec"]["replicas"] == 0 and {
        "--model=/cache/my: model #2",
        "--quantize=int4",
    } < set(on_cpu["args"])
    assert list(of_kind("HorizontalPodAutoscaler", objects)) == ["plimsoll-worker-007"]


def test_further_models_reach_their_pod_as_a_file():
    worker = of_kind("Deployment", render(EVERYTHING))["plimsoll-worker-007"]
    annotations = worker["spec"]["template"]["metadata"]["annotations"]
    listed = tomllib.loads(annotations["plimsoll/models"])
    assert listed == {"models": EVERYTHING["models"][0]["alongside"]}
    assert annotations["team"] == "1"
    [container] = pod_of(worker)["containers"]
    assert "--models=/etc/plimsoll/models.toml" in container["args"]
    assert {"name": "models", "mountPath": "/etc/plimsoll"} in container["volumeMounts"]


def test_settings_can_be_taken_away():
    part = {"limits": {"nvidia.com/mig-1g.10gb": 1}}
    values = {
        "models": [
            {"name": "a", "model": "a/b", "nodeSelector": {}, "resources": part},
            {"name": "b", "model": "a/b"},
        ],
        "worker": {
            "nodeSelector": {"card": "true"},
            "resources": None,
            "tolerations": None,
            "podAnnotations": None,
        },
        "secrets": {"hubToken": None},
        "dashboard": {"enabled": True, "labels": None},
    }
    own, usual = (
        pod_of(of_kind("Deployment", render(values))[f"plimsoll-worker-{name}"]) for name in "ab"
    )
    assert "nodeSelector" not in own and own["containers"][0]["resources"] == part
    assert usual["nodeSelector"] and usual["containers"][0]["resources"] == {
        "limits": {"nvidia.com/gpu": 1}
    }


def test_every_selector_finds_one_deployment():
    objects = render(EVERYTHING)
    pods = {
        name: each["spec"]["template"]["metadata"]["labels"]
        for name, each in of_kind("Deployment", objects).items()
    }

    def selected(labels):
        return [name for name, theirs in pods.items() if labels.items() <= theirs.items()]

    for name in pods:
        policy = of_kind("NetworkPolicy", objects)[name]["spec"]
        budget = of_kind("PodDisruptionBudget", objects)[name]["spec"]["selector"]["matchLabels"]
        service = of_kind("Service", objects)[name]["spec"]["selector"]
        assert (
            selected(service)
            == selected(budget)
            == selected(policy["podSelector"]["matchLabels"])
            == [name]
        )
        if name != "plimsoll":
            [peer] = policy["ingress"][0]["from"]
            assert selected(peer["podSelector"]["matchLabels"]) == ["plimsoll"]
    monitored = of_kind("ServiceMonitor", objects)["plimsoll"]["spec"]["selector"][
        "matchLabels"
    ].items()
    services = of_kind("Service", objects).items()
    assert [name for name, each in services if monitored <= each["metadata"]["labels"].items()] == [
        "plimsoll"
    ]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"worker": {"replica": 2}}, "replica"),
        ({"models": []}, "models"),
        ({"models": [{"name": "Big_One", "model": "a/b"}]}, "name"),
        ({"models": [{"name": "a", "model": "a/b", "device": "gpu"}]}, "device"),
        ({"models": [{"name": "a", "model": "a/b"}] * 2}, "twice"),
        (
            {
                "models": [
                    {
                        "name": "a",
                        "model": "b",
                        "servedName": "a/b",
                        "autoscaling": {"enabled": True},
                    }
                ]
            },
            "servedName",
        ),
        (
            {"secrets": {"apiKeys": {"value": KEYS}}, "serviceMonitor": {"enabled": True}},
            "metricsKey",
        ),
        ({"secrets": {"hubToken": {"value": "a", "existingSecret": "b"}}}, "give one"),
        (
            {
                "secrets": {
                    "hubToken": {"value": "a", "key": "k"},
                    "workerSecret": {"value": "b", "key": "k"},
                }
            },
            "key k",
        ),
    ],
)
def test_a_wrong_value_is_named(values, complaint):
    with pytest.raises(Failed, match=complaint):
        render(values)


def test_it_passes_lint_and_has_the_programs_version():
    run("helm", "lint", "--strict", "--kube-version=1.30.0", CHART)
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"' in (ROOT / "Cargo.toml").read_text()
