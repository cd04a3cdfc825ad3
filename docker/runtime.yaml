# A runtime for `torchrun`, which a task names as runtime="torch-distributed":
#
#   kubectl apply -n ml -f runtime.yaml
#
# Trainer has an optional ClusterTrainingRuntime of the same name. In this namespace, tasks get this one.
# To change it while jobs use it, apply a copy under a new name: an edit breaks the jobs that are queued.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-distributed
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                spec:
                  # A failed pod stays, so that the task can say why it failed.
                  restartPolicy: Never
                  # The time to save a checkpoint when the job is preempted.
                  terminationGracePeriodSeconds: 120
                  containers:
                    - name: node
                      image: pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime
                      terminationMessagePolicy: FallbackToLogsOnError
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    # The default of 64 MB is too small for NCCL and for data loaders.
                    - name: shm
                      emptyDir: {medium: Memory}
