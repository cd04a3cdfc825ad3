# What Airflow's workers and triggerers need. Apply it in each namespace that runs jobs:
#
#   kubectl apply -n ml -f rbac.yaml
#   kubectl create rolebinding airflow-trainer -n ml --role=airflow-trainer \
#     --serviceaccount=airflow:airflow-worker --serviceaccount=airflow:airflow-triggerer
#   kubectl create rolebinding airflow-trainer-restarts -n ml --role=airflow-trainer-restarts \
#     --serviceaccount=airflow:airflow-worker --serviceaccount=airflow:airflow-triggerer
#   kubectl create clusterrolebinding airflow-trainer --clusterrole=airflow-trainer \
#     --serviceaccount=airflow:airflow-worker
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-trainer
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [get, list, watch, create, patch, delete]
  # `patch` marks these as in use, and only `gc` deletes them.
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainingruntimes]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # Jobs run without the rest, but each rule that is left out makes their waits and failures less clear.
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get, list, watch]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list, watch]
  - apiGroups: [visibility.kueue.x-k8s.io]
    resources: [localqueues/pendingworkloads]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # Its own namespace only, to learn whether that enforces Pod Security `restricted`.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
---
# Optional. With it a stalled job is restarted in seconds and keeps its admission. Without, it queues again.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-trainer-restarts
rules:
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
---
# Only for force_delete_lost_pods. Workers need it, and triggerers do not.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-trainer-lost-pods
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
---
# Only for KueueJobOperator, beside the first Role. Leave out the kinds that you do not run.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: airflow-trainer-workloads
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [jobset.x-k8s.io]
    resources: [jobsets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [ray.io]
    resources: [rayjobs, rayclusters]
    verbs: [get, list, watch, create, patch, delete]
---
# To use ClusterTrainingRuntimes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: airflow-trainer
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [clustertrainingruntimes]
    verbs: [get, list]
---
# Only to create ClusterTrainingRuntimes, and to collect those that no TrainJob in any namespace names.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: airflow-trainer-runtimes
rules:
  - apiGroups: [trainer.kubeflow.org]
    resources: [clustertrainingruntimes]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [trainer.kubeflow.org]
    resources: [trainjobs]
    verbs: [list]
---
# Optional. Without it, every queued job that has tolerations is warned that Kueue may replace them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: airflow-trainer-flavors
rules:
  - apiGroups: [kueue.x-k8s.io]
    resources: [resourceflavors, clusterqueues, localqueues]
    verbs: [get]
---
# Only for KueueQueueOperator. Whoever has it can change any queue's quota.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: airflow-trainer-queues
rules:
  - apiGroups: [kueue.x-k8s.io]
    resources: [resourceflavors, clusterqueues]
    verbs: [get, create, patch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues]
    verbs: [get, list, create, patch]
