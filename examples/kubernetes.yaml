# Runs the image that examples/Dockerfile builds. Push it to your registry and put its name below.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cpulaunch-example
spec:
  selector:
    matchLabels:
      app: cpulaunch-example
  template:
    metadata:
      labels:
        app: cpulaunch-example
    spec:
      enableServiceLinks: false # a Service named cpulaunch would set variables that read as options
      terminationGracePeriodSeconds: 35 # longer than the preStop wait and CPULAUNCH_GRACE together
      containers:
        - name: server
          image: cpulaunch-example
          imagePullPolicy: IfNotPresent
          env:
            - name: CPULAUNCH_NINSTANCES # as many workers as the CPU and memory limits below allow
              value: auto
            - name: CPULAUNCH_REQUEST # the pod is ready once every worker has answered this, so a broken model stalls a rollout
              value: GET /embed?text=hello
            - name: CPULAUNCH_GRACE
              value: "25"
            - name: CPULAUNCH_MAX_MEMORY
              value: 200Mi
            - name: CPULAUNCH_LOG_FORMAT
              value: json
          ports:
            - name: http
              containerPort: 8000
            - name: metrics
              containerPort: 9100
          # Kubernetes sends TERM while traffic is still being routed here. The wait lets that end first.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"]
          # The launcher replaces a hung worker itself, so there is no liveness probe to restart the whole pod.
          readinessProbe:
            httpGet:
              path: /ready
              port: metrics
          # Equal, whole-number requests and limits get exclusive CPUs under the static CPU manager.
          # Without that manager the limit is a quota, and cpulaunch sizes the threads to it.
          resources:
            requests:
              cpu: "4"
              memory: 1Gi
            limits:
              cpu: "4"
              memory: 1Gi
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              # add: [SYS_NICE]  # lets numactl bind memory on nodes with several sockets
---
apiVersion: v1
kind: Service
metadata:
  name: cpulaunch-example
spec:
  selector:
    app: cpulaunch-example
  ports:
    - port: 80
      targetPort: http
