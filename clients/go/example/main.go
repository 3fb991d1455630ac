// Runs one prompt, prints the answer as it streams, and asks before each tool call.
//
//	go mod tidy
//	SANDLOT_TOKEN=... go run ./example -agent codex -endpoint scripted "RUN ls"
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"os"

	"google.golang.org/grpc"

	sandlot "sandlot.dev/go"
	pb "sandlot.dev/go/sandlotv1"
)

func main() {
	address := flag.String("address", "127.0.0.1:7460", "the server")
	agent := flag.String("agent", "claude", "an id from `sandlot agents list`")
	endpoint := flag.String("endpoint", "", "where model calls go")
	cwd := flag.String("cwd", "", "the workspace, on the server")
	flag.Parse()

	client, err := sandlot.Dial(*address, os.Getenv("SANDLOT_TOKEN"), grpc.WithInsecure())
	if err == nil {
		defer client.Close()
		session := &pb.Session{Id: sandlot.NewID(), Agent: *agent, Endpoint: *endpoint, Cwd: *cwd}
		err = run(context.Background(), client, session, flag.Arg(0))
	}
	if err != nil {
		log.Fatalln(sandlot.Reason(err), err)
	}
}

func run(ctx context.Context, client *sandlot.Client, session *pb.Session, prompt string) error {
	if _, err := client.CreateSession(ctx, &pb.CreateSessionRequest{Session: session}); err != nil {
		return err
	}
	turn := &pb.Turn{Id: sandlot.NewID(), Prompt: prompt}
	if _, err := client.CreateTurn(ctx, &pb.CreateTurnRequest{SessionId: session.Id, Turn: turn}); err != nil {
		return err
	}
	answers := bufio.NewScanner(os.Stdin)
	return client.Watch(ctx, &pb.WatchEventsRequest{SessionId: session.Id, TurnId: turn.Id}, func(e *pb.Event) error {
		fmt.Print(e.GetItemDelta().GetText())
		if request := e.GetPermissionRequested(); request.GetState() == pb.PermissionRequest_PENDING {
			fmt.Printf("\nAllow %q? [y/N]\n", request.Title)
			answer := &pb.ResolvePermissionRequestRequest{SessionId: session.Id, Id: request.Id}
			answer.Decision = pb.PermissionRequest_DENY
			if answers.Scan() && answers.Text() == "y" {
				answer.Decision = pb.PermissionRequest_ALLOW_ONCE
			}
			_, err := client.ResolvePermissionRequest(ctx, answer)
			return err
		}
		if ended := e.GetTurnEnded(); ended != nil && ended.StopReason != pb.Turn_COMPLETED {
			return fmt.Errorf("the turn ended as %s: %s", ended.StopReason, ended.GetError().GetMessage())
		}
		return nil
	})
}
