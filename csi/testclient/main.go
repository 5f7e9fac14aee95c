// Command testclient makes one call to a CSI driver, for the tests:
//
//	testclient SOCKET SERVICE/METHOD JSON
//
// It prints the reply as JSON, or {"code": ..., "message": ...} for a refusal.
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
)

func main() {
	if len(os.Args) != 4 {
		log.Fatal("usage: testclient SOCKET SERVICE/METHOD JSON")
	}
	service, name, _ := strings.Cut(os.Args[2], "/")
	services := csi.File_csi_proto.Services()
	method := services.ByName(protoreflect.Name(service)).Methods().ByName(protoreflect.Name(name))
	request, reply := dynamicpb.NewMessage(method.Input()), dynamicpb.NewMessage(method.Output())
	if err := protojson.Unmarshal([]byte(os.Args[3]), request); err != nil {
		log.Fatal(err)
	}
	conn, err := grpc.NewClient("unix://"+os.Args[1], grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	if err := conn.Invoke(context.Background(), "/csi.v1."+os.Args[2], request, reply); err != nil {
		refusal := status.Convert(err)
		json.NewEncoder(os.Stdout).Encode(map[string]string{"code": refusal.Code().String(), "message": refusal.Message()})
		return
	}
	fmt.Println(protojson.Format(reply))
}
