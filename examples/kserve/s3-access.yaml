# KServe's init container finds the Secret through the ServiceAccount, and downloads storageUri.
apiVersion: v1
kind: Secret
metadata:
  name: s3-credentials
stringData:
  AWS_ACCESS_KEY_ID: YOUR_KEY
  AWS_SECRET_ACCESS_KEY: YOUR_SECRET
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: s3-reader
secrets:
  - name: s3-credentials
