#!/usr/bin/env bash
# The speed benchmark on two ranks, in two network namespaces joined by a slow link. Needs root.
#     benchmarks/slow_link.sh 1gbit --workloads paper
set -euo pipefail
rate=$1
shift
names=("aefs-$$-0" "aefs-$$-1")
trap 'for name in "${names[@]}"; do ip netns delete "$name"; done' EXIT
for name in "${names[@]}"; do ip netns add "$name"; done
ip link add slow0 netns "${names[0]}" type veth peer name slow1 netns "${names[1]}"

for rank in 0 1; do
    inside=(ip netns exec "${names[rank]}")
    "${inside[@]}" ip address add "10.77.0.$((rank + 1))/24" dev "slow$rank"
    "${inside[@]}" ip link set lo up
    "${inside[@]}" ip link set "slow$rank" up
    "${inside[@]}" tc qdisc add dev "slow$rank" root tbf rate "$rate" burst 128kb latency 100ms
done

ranks=()
for rank in 0 1; do
    RANK=$rank WORLD_SIZE=2 MASTER_ADDR=10.77.0.1 MASTER_PORT=29500 OMP_NUM_THREADS=1 \
        ip netns exec "${names[rank]}" python -m benchmarks.speed "$@" &
    ranks+=($!)
done
for process in "${ranks[@]}"; do wait "$process"; done
