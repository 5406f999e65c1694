version: v2
lint:
  use:
    - STANDARD
  except:
    # The folders are the Python import paths: splitserve.proto.v1 and splitserve.proto.worker.v1.
    - PACKAGE_DIRECTORY_MATCH
breaking:
  use:
    - FILE
