version: v2
inputs: [{directory: ../../proto}]
plugins: [{local: protoc-gen-es, out: gen, opt: [target=js, import_extension=js]}]
