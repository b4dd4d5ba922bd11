apiVersion: v2
name: plimsoll
description: A text-generation server that does not run out of GPU memory
version: 0.1.0
appVersion: "0.1.0"
# The scheduler's preStop hook is a sleep.
kubeVersion: ">=1.30.0-0"
