#!/bin/bash
# Make the guest a Kubernetes node. It refuses to run anywhere else.
#
#   node.sh up DRIVER KUBECONFIG FOLDER   start containerd and the kubelet; DRIVER is for cgroups,
#                                         and FOLDER is what runtime.sh has made
#   node.sh containerd                    kill containerd, and start it again
#
# containerd, runc and kubelet must be on PATH. The logs are in /run/node.
set -euo pipefail
grep -q corelot_lab= /proc/cmdline || { echo "this runs only in the guest" >&2; exit 1; }
run=/run/node busybox=/run/lab/busybox

start() { # Go would spin on every emulated CPU, and there is one real one behind them all.
    GOMAXPROCS=2 setsid "$@" </dev/null >>"$run/$1.log" 2>&1 &
    echo $! >"$run/$1.pid"
}

start_containerd() {
    if [ -e $run/containerd.pid ]; then
        kill -KILL "$(<$run/containerd.pid)"
        while [ -S /run/nri/nri.sock ] && ctr version >/dev/null 2>&1; do sleep 0.5; done
    fi
    rm -f /run/nri/nri.sock
    start containerd --config $run/containerd.toml
    until [ -S /run/nri/nri.sock ]; do
        kill -0 "$(<$run/containerd.pid)"
        sleep 0.5
    done
}

up() {
    mkdir -p $run /var/log/pods /var/lib/kubelet
    mount -t tmpfs kubelet /var/lib/kubelet
    $busybox ip link set eth0 up
    $busybox ip address add 10.0.2.15/24 dev eth0
    printf '127.0.0.1 localhost\n10.0.2.15 guest\n' >/etc/hosts
    # Pods have addresses of the guest's own network, so they reach the server without NAT.
    echo 1 | tee /proc/sys/net/ipv4/{ip_forward,conf/eth0/proxy_arp} >/dev/null
    mkdir -p $run/cni
    cat >$run/cni/pods.conf <<END
{"cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipam": {"type": "host-local",
 "subnet": "10.0.2.128/25", "dataDir": "$run/addresses", "routes": [{"dst": "0.0.0.0/0"}]}}
END
    cat >$run/containerd.toml <<END
version = 2
root = "$run/containerd"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/busybox:1"
  disable_apparmor = true
  cni = {bin_dir = "$3/cni", conf_dir = "$run/cni"}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {SystemdCgroup = $([ "$1" = systemd ] && echo true || echo false)}
[plugins."io.containerd.nri.v1.nri"]
  disable = false
  # Emulation is too slow for the defaults of 2 s and 5 s.
  plugin_request_timeout = "30s"
  plugin_registration_timeout = "30s"
END
    cat >$run/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
enableServer: false
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: $1
resolvConf: ""
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 50Mi}
imageGCHighThresholdPercent: 100
reservedSystemCPUs: "0-1"
END
    start_containerd
    ctr --namespace k8s.io images import "$3/image.tar" >/dev/null
    start kubelet --config $run/kubelet.yaml --cert-dir $run/pki \
        --kubeconfig "$2" --hostname-override guest --node-ip 10.0.2.15
}

case $1 in
    up) up "${@:2}" ;;
    containerd) start_containerd ;;
esac
