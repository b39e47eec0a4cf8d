import json

import pytest
import yaml


def test_manifests_have_crds_only_on_request_and_confine_both_parts(cli):
    def objects(*flags):
        return json.loads(cli("kube", "manifests", *flags, "--json").out)["items"]

    assert list(yaml.safe_load_all(cli("kube", "manifests").out)) == objects()
    assert "CustomResourceDefinition" not in {each["kind"] for each in objects()}
    trial = {
        each["kind"]: each
        for each in objects("--crds=topology", "--node-selector=pool=trial", "--observe")
    }
    scheduler, agent = (
        trial[kind]["spec"]["template"]["spec"] for kind in ("Deployment", "DaemonSet")
    )
    assert "CustomResourceDefinition" in trial
    assert "--node-selector=pool=trial" in scheduler["containers"][0]["args"]
    assert agent["nodeSelector"]["pool"] == "trial"
    assert "--observe" in agent["containers"][0]["args"]


def test_manifests_run_a_second_kube_scheduler_with_the_extender(cli):
    printed = cli("kube", "manifests", "--kube-scheduler=stock:1", "--namespace=ours")
    named = {
        e["kind"]: e
        for e in yaml.safe_load_all(printed.out)
        if e["metadata"]["name"] == "corelot-extender"
    }
    [config] = map(yaml.safe_load, named["ConfigMap"]["data"].values())
    assert config["profiles"] == [{"schedulerName": "corelot-kube-scheduler"}]
    assert named["Deployment"]["spec"]["template"]["spec"]["containers"][1]["image"] == "stock:1"
    assert "pod-security.kubernetes.io/enforce=privileged" in printed.err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("kube manifests --crds topolgy", "--crds: no CRDs are called 'topolgy'; did you mean"),
        (
            "kube manifests --node-selector trial",
            "--node-selector 'trial': write a label as KEY=VALUE",
        ),
        ("kube manifests --namespace Ours", "--namespace 'Ours': write small letters"),
        ("kube manifests --advisor /var/run/a.sock", "--advisor: write the absolute path"),
        ("kube manifests --windows-image a --node-selector kubernetes.io/os=linux", "drop one"),
        ("kube scheduler --kubeconfig absent", "absent: No such file or directory"),
        ("kube scheduler --kubeconfig empty", "empty: "),
        ("kube scheduler --kubeconfig empty --lease 0", "--lease: give between"),
        ("kube scheduler --kubeconfig empty --strategy tight", "--strategy: 'tight' is not known"),
        ("kube extender --kubeconfig empty --listen 0.0.0.0:9465", "give all of --tls-cert"),
        (
            "kube extender --kubeconfig empty --tls-cert a --tls-key b --client-ca c",
            "--tls-key: No such",
        ),
        ("status --kubeconfig empty", "--kubeconfig is for --cluster"),
        ("plan", "name a FILE, or use --cluster"),
    ],
)
def test_mistakes_name_their_flag(cli, tmp_path, arguments, complaint):
    (tmp_path / "empty").touch()
    assert complaint in cli(*arguments.split(), status=2).err
